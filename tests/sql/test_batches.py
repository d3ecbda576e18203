import contextlib
import io
import json
import pickle
import sqlite3

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import basalt_compile as bc
from basalt_compile import sql
from tests.support import needs_module, run_python

QUERY = "SELECT features, label FROM samples ORDER BY id"


@pytest.fixture(params=["sqlite", "postgres"])
def table(request):
    """Makes the table `samples` from (features, label) rows, and gives the connection."""
    connection = request.getfixturevalue(request.param)

    def make(rows):
        if request.param == "sqlite":
            connection.execute("CREATE TABLE samples (id INTEGER, features TEXT, label REAL)")
            rows = [(None if features is None else json.dumps(features), label) for features, label in rows]
        else:
            connection.execute("CREATE TABLE samples (id INTEGER, features REAL[], label REAL)")
        marks = "?, ?, ?" if request.param == "sqlite" else "%s, %s, %s"
        numbered = [(index, *row) for index, row in enumerate(rows)]
        connection.cursor().executemany(f"INSERT INTO samples VALUES ({marks})", numbered)
        return connection

    return make


def whole(connection, query, params=(), *, batch_size=2, **options):
    batches = sql.batches(connection, query, params, batch_size=batch_size, **options)
    return [np.concatenate(column) for column in zip(*batches, strict=True)]


def test_every_epoch_has_every_row_and_the_short_batch(table, rng):
    features, labels = rng.standard_normal((7, 5), "float32"), rng.standard_normal(7, "float32")
    batches = sql.batches(table(zip(features.tolist(), labels.tolist(), strict=True)), QUERY, batch_size=3)
    for _ in range(2):
        got = list(batches)
        assert [len(x) for x, _ in got] == [3, 3, 1]
        assert_array_equal(np.concatenate([x for x, _ in got]), features)
        assert_array_equal(np.concatenate([y for _, y in got]), labels)


def test_two_passes_at_once_and_a_commit_between_batches(table):
    connection = table([([float(index)], 0) for index in range(5)])
    batches, seen = sql.batches(connection, QUERY, batch_size=2), []
    for (first, _), (second, _) in zip(batches, batches, strict=True):
        assert_array_equal(first, second)
        seen += first.ravel().tolist()
        connection.commit()
    assert seen == [0, 1, 2, 3, 4]


def test_no_rows_give_no_batches(table):
    assert list(sql.batches(table([]), QUERY, batch_size=2)) == []


@pytest.mark.parametrize(
    ("row", "error", "message"),
    [
        ((None, 1), bc.ParameterError, "row 4 of the column 'features' is NULL"),
        (([1.0, None], 1), bc.ParameterError, "row 4 of the column 'features' has NULL inside"),
        (([1.0, 2.0], None), bc.ParameterError, "row 4 of the column 'label' is NULL"),
        (([1.0], 1), bc.ShapeError, r"row 4 of the column 'features' has the shape \(1,\).* \(2,\)"),
        (([], 1), bc.ShapeError, r"row 4 of the column 'features' has the shape \(0,\)"),
        (([[1.0], [2.0]], 1), bc.ShapeError, r"row 4 of the column 'features' has the shape \(2, 1\)"),
    ],
)
def test_a_bad_row_is_named_wherever_it_falls_in_a_batch(table, row, error, message):
    connection = table([*[([1.0, 2.0], 0)] * 3, row])
    for batch_size in (1, 2, 3, 10):
        with pytest.raises(error, match=message):
            whole(connection, QUERY, batch_size=batch_size)


@pytest.mark.parametrize("batch_size", [1, 2, 10])
def test_fill_takes_the_place_of_null_even_in_the_first_rows(table, batch_size):
    connection = table([(None, None), (None, 1), ([1.5, None], 2), ([3.0, 4.0], None)])
    features, labels = whole(connection, QUERY, batch_size=batch_size, fill=-0.5)
    assert_array_equal(features, [[-0.5, -0.5], [-0.5, -0.5], [1.5, -0.5], [3, 4]])
    assert_array_equal(labels, [-0.5, 1, 2, -0.5])
    features, labels = whole(connection, QUERY, batch_size=batch_size, fill={"features": 0, "label": np.nan})
    assert_array_equal(features, [[0, 0], [0, 0], [1.5, 0], [3, 4]])
    assert_array_equal(labels, [np.nan, 1, 2, np.nan])


def test_fill_does_not_hide_a_ragged_array(table):
    with pytest.raises(bc.ShapeError, match="row 2"):
        whole(table([([1.0, None], 0), ([1.0], 0)]), QUERY, fill=0)


def test_bad_arguments(sqlite):
    with pytest.raises(bc.ParameterError, match="batch_size must be at least 1"):
        sql.batches(sqlite, "SELECT 1", batch_size=0)
    with pytest.raises(bc.ParameterError, match="fill must be a number"):
        sql.batches(sqlite, "SELECT 1", batch_size=1, fill="0")
    with pytest.raises(bc.ParameterError, match="needs a connection"):
        sql.batches("data.db", "SELECT 1", batch_size=1)
    with pytest.raises(bc.ParameterError, match="fill names the column 'b'"):
        whole(sqlite, "SELECT 1 AS a", fill={"b": 0})


def test_sqlite_blobs_parameters_and_row_factories(sqlite):
    sqlite.row_factory = lambda cursor, row: dict(enumerate(row))
    blob = np.array([1.5, np.inf], "<f4")
    features, ids = whole(sqlite, "SELECT :blob, :id", {"blob": blob.tobytes(), "id": 2**62 + 1})
    assert_array_equal(features, blob[None], strict=True)
    assert ids.tolist() == [2**62 + 1]


@pytest.mark.parametrize("value", [b"abc", "cat", "12", "[1, 2", "[[1], [2, 3]]", '["1"]', '[null, "1"]', "[{}]"])
def test_sqlite_values_that_are_not_numbers(sqlite, value):
    with pytest.raises(bc.ParameterError, match="row 1 of the column 'x'"):
        whole(sqlite, "SELECT ? AS x", (value,), fill=0)


@pytest.mark.parametrize(
    ("kind", "dtype", "values"),
    [
        ("bool", "bool", [True, False]),
        ("int2", "int16", [-32768, 7]),
        ("int4", "int32", [-(2**31), 7]),
        ("int8", "int64", [2**62 + 1, -7]),
        ("real", "float32", [np.nan, -np.inf]),
        ("float8", "float64", [np.pi, 1e-300]),
        ("numeric", "float64", [0.1, -12.25]),
    ],
)
def test_postgres_types_as_scalars_and_arrays(postgres, kind, dtype, values):
    query = f"""SELECT v, ARRAY[v, v, v], ARRAY[[v], [v]], ARRAY[v, NULL], nullif(v, v)
                FROM unnest(%s::{kind}[]) AS v"""
    expected = np.array(values, dtype)
    scalars, vectors, matrices, holed, nulls = whole(postgres, query, (values,), fill=1)
    assert_array_equal(scalars, expected, strict=True)
    assert_array_equal(vectors, expected[:, None].repeat(3, 1), strict=True)
    assert_array_equal(matrices, expected[:, None, None].repeat(2, 1), strict=True)
    assert_array_equal(holed, np.stack([expected, np.ones(2, dtype)], 1), strict=True)
    assert_array_equal(nulls, np.ones(2, dtype), strict=True)


def test_postgres_lower_bounds_and_percent_signs(postgres):
    query = "SELECT x::real[], 7 % 4 FROM (VALUES ('{1,2}'), ('[0:1]={3,4}')) AS rows (x);"
    assert [column.tolist() for column in whole(postgres, query)] == [[[1, 2], [3, 4]], [3, 3]]


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("SELECT 'abcd'::bytea AS x", "'x' is bytea"),
        ("SELECT ARRAY['1'] AS x", r"'x' is text\[\]"),
        ("SELECT NULL::real[] AS x", "NULL in every row"),
        ("SELECT NULL::int AS x", "fill for row 1 of the column 'x' must be int32"),
    ],
)
def test_postgres_refusals(postgres, query, message):
    with pytest.raises(ValueError, match=message):
        whole(postgres, query, fill=0.5)


@pytest.mark.parametrize("autocommit", [False, True])
def test_the_cursor_is_on_the_server_and_goes_when_the_loop_is_left(postgres, autocommit):
    postgres.autocommit, postgres.row_factory = autocommit, needs_module("psycopg.rows").dict_row
    count = "SELECT count(*) FROM pg_cursors WHERE name <> ''"
    postgres.execute("CREATE TABLE kept (x int)")
    for _ in sql.batches(postgres, "SELECT generate_series(1, 100)", batch_size=2):
        assert postgres.execute(count).fetchone() == {"count": 1}
        postgres.execute("INSERT INTO kept VALUES (1)")
        break
    assert postgres.execute(count).fetchone() == {"count": 0}
    assert postgres.execute("SELECT x FROM kept").fetchall() == [{"x": 1}]
    assert postgres.execute("SELECT ARRAY[1.5::real] AS x", binary=True).fetchone() == {"x": [1.5]}


def test_an_epoch_dropped_after_a_rollback_leaves_the_connection_usable(postgres):
    epoch = iter(sql.batches(postgres, "SELECT generate_series(1, 100)", batch_size=2))
    next(epoch)
    postgres.rollback()
    postgres.execute("SELECT 1")
    epoch.close()
    assert postgres.execute("SELECT 2").fetchone() == (2,)


def test_a_connection_lost_in_an_epoch_is_an_error_and_not_its_end(postgres):
    query = "SELECT i, CASE WHEN i = 5 THEN pg_terminate_backend(pg_backend_pid()) END FROM generate_series(1, 99) i"
    with pytest.raises(needs_module("psycopg").OperationalError):
        whole(postgres, query, fill=0)


def test_pgvector(pgvector):
    (schema,) = pgvector.execute(
        "SELECT extnamespace::regnamespace FROM pg_extension WHERE extname = 'vector'"
    ).fetchone()
    query = f"SELECT x::{schema}.vector, x::{schema}.halfvec FROM (VALUES (NULL), ('[1,2.5,-3]')) AS rows (x)"
    full, half = whole(pgvector, query, batch_size=1, fill=0)
    assert_array_equal(full, np.array([[0, 0, 0], [1, 2.5, -3]], "float32"), strict=True)
    assert_array_equal(half, full.astype("float16"), strict=True)


# ru_maxrss would start from the parent's size.
PEAKS = """
import sqlite3, sys, pathlib, re
from basalt_compile import sql
connection = (__import__("psycopg") if "://" in sys.argv[1] else sqlite3).connect(sys.argv[1])
for rows in (2000, 20000):
    assert sum(len(x) for x, in sql.batches(connection, f"SELECT x FROM wide LIMIT {rows}", batch_size=128)) == rows
    print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""


@pytest.mark.skipif("sys.platform != 'linux'")
def test_memory_is_flat_when_the_table_grows_ten_times(place):
    connection = (needs_module("psycopg") if "://" in place else sqlite3).connect(place)
    value = "array_fill(1.5::real, ARRAY[768])" if "://" in place else "zeroblob(4 * 768)"
    counter = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 20000)"
    connection.execute(f"CREATE TABLE wide AS {counter} SELECT {value} AS x FROM n")
    connection.commit()
    connection.close()
    small, large = map(int, run_python("-c", PEAKS, place).split())
    assert large - small < 4096  # kilobytes, beside 54,000 of further rows


@pytest.mark.parametrize("limit", [np.int64(3), np.float32(2.5), np.array(3)])
def test_sqlite_compares_a_numpy_parameter_as_a_number(limit):
    query = "SELECT b FROM (SELECT 2 AS b UNION SELECT 3) WHERE b < "
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        for mark, params in (("?", (limit,)), (":limit", {"limit": limit})):
            assert [b.tolist() for (b,) in sql.batches(connection, query + mark, params, batch_size=5)] == [[2]]


def test_params_may_be_none_an_array_or_an_iterator(table, request):
    connection = table([([1.0], label) for label in range(4)])
    mark = "?" if isinstance(connection, sqlite3.Connection) else "%s"
    assert len(whole(connection, QUERY, None)[1]) == 4
    for params in (np.array([0, 2]), np.float32([0, 2]), iter([0, 2]), range(0, 3, 2)):
        query = f"SELECT label FROM samples WHERE label > {mark} AND label <= {mark} ORDER BY id"
        batches = sql.batches(connection, query, params, batch_size=4)
        assert [labels.tolist() for _ in range(2) for (labels,) in batches] == [[1, 2]] * 2
    for params in (1, "ab", {0, 2}, np.array(1), np.ones((2, 2))):
        with pytest.raises(bc.ParameterError, match="a value for each placeholder"):
            sql.batches(connection, query, params, batch_size=4)


def test_an_array_is_a_parameter_on_postgres(postgres):
    query = "SELECT n FROM generate_series(1, 5) AS n WHERE n = ANY(%s)"
    assert whole(postgres, query, [np.array([2, 4])])[0].tolist() == [2, 4]


@pytest.mark.parametrize("factory", [bytes, bytearray, lambda data: data.decode("latin-1")])
def test_text_is_never_taken_for_a_blob(sqlite, factory):
    sqlite.text_factory = factory
    query = "SELECT NULL, x'0000803f' UNION ALL SELECT '[1, 2.5]', x'00000040'"
    assert [x.tolist() for x in whole(sqlite, query, batch_size=1, fill=0)] == [[[0, 0], [1, 2.5]], [[1], [2]]]
    with pytest.raises(bc.ParameterError, match="only numbers"):
        whole(sqlite, "SELECT 'abcd'")
    assert sqlite.text_factory is factory


def test_a_blob_that_says_what_it_is_is_not_read_as_float32(sqlite):
    np.save(saved := io.BytesIO(), np.array([1, 2.5]))
    for blob in (saved.getvalue(), b"[1, 2.5]"):
        assert whole(sqlite, "SELECT ?", [blob])[0].tolist() == [[1, 2.5]]
    for blob in (saved.getvalue()[:-4], saved.getvalue()[:8], *(pickle.dumps([1] * n) for n in range(2, 6))):
        with pytest.raises(bc.ParameterError, match="row 1"):
            whole(sqlite, "SELECT ?", [blob])


@pytest.mark.parametrize("rows", ["(0.5), ({0})", "(NULL), ({0})", "('[0, 0]'), ('[0.5, {0}]')"])
def test_a_large_integer_is_never_rounded(sqlite, rows):
    assert whole(sqlite, f"VALUES {rows.format(2**60)}", fill=0.0)[0].max() == 2**60
    with pytest.raises(bc.ParameterError, match=r"row 2 .* would round"):
        whole(sqlite, f"VALUES {rows.format(2**60 + 1)}", fill=0.0)


def test_a_large_numeric_is_never_rounded(postgres):
    exact = whole(postgres, "SELECT 1e30::numeric, 'Infinity'::numeric, ARRAY[1e30::float8]")
    assert [x.item() for x in exact] == [1e30, np.inf, 1e30]
    with pytest.raises(bc.ParameterError, match="would round"):
        whole(postgres, f"SELECT sum({2**60 + 1})")


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_one_column_for_each_feature(request, database):
    connection = request.getfixturevalue(database)
    connection.execute("CREATE TABLE pumps (label BIGINT, temp REAL, rpm BIGINT, vib REAL)")
    connection.execute("INSERT INTO pumps VALUES (1, 40.5, 900, NULL), (0, 30, 1500, 2), (1, 1.5, 9007199254740993, 3)")

    def read(inputs, rows=2):
        query = f"SELECT * FROM pumps ORDER BY rpm LIMIT {rows}"
        (batch,) = sql.batches(connection, query, batch_size=4, fill=-1, inputs=inputs)
        return [array.tolist() for array in batch]

    assert read([..., "label"]) == [[[40.5, 900, -1], [30, 1500, 2]], [1, 0]]
    assert read([np.array(["vib", "temp"]), ["label"]]) == [[[-1, 40.5], [2, 30]], [[1], [0]]]
    assert read([["rpm", "label"]], 3)[0][2] == [2**53 + 1, 1]
    mistakes = {"would be rounded": [...], "one column named 'tmp'": ["tmp"], "inputs must list": [..., ...]}
    for cause, inputs in (mistakes | {"none is left": [["label", "temp", "rpm", "vib"], ...]}).items():
        with pytest.raises(bc.ParameterError, match=cause):
            read(inputs, 3)
