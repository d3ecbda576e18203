import contextlib
import shutil
import sqlite3
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest

import basalt_compile as bc
from basalt_compile import sql
from tests.support import needs_module, run_python


def scaling(factor):
    x = bc.input("x", ())
    return bc.Graph([x], x * bc.parameter(float(factor), "factor"))


def factor_of(graph):
    return graph.parameters()[0].numpy().item()


def test_models_come_back_with_their_details(place):
    registry, before = sql.Registry(place), datetime.now(UTC)
    metrics = {"auc": np.float32(0.75), "losses": np.array([2.0, 1.0])}
    first = registry.register("ranker", 9, scaling(2), metrics=metrics, data_version="2024-06")
    second = registry.register("ranker", "10", bc.compile(scaling(3)))
    other = registry.register("other", 1, scaling(4))
    assert (first.name, first.version, first.data_version) == ("ranker", "9", "2024-06")
    assert (first.metrics, first.framework_version) == ({"auc": 0.75, "losses": [2, 1]}, bc.__version__)
    assert before <= first.created_at <= second.created_at <= datetime.now(UTC)

    reopened = sql.Registry(place)
    assert reopened.list() == [first, second, other]
    assert reopened.list("ranker") == [first, second]
    assert reopened.list("absent") == []
    assert reopened.load("ranker")(5) == 15
    assert factor_of(reopened.load("ranker", "9")) == factor_of(reopened.load("ranker", 9)) == 2
    with pytest.raises(bc.ParameterError, match="no model named 'absent'"):
        reopened.load("absent")
    with pytest.raises(bc.ParameterError, match=r"no version '3'.*'9', '10'"):
        reopened.load("ranker", 3)


def test_text_stays_text(place):
    text, registry = "o'brien\"; -- ? %s \\ 模型\n", sql.Registry(place)
    registry.register(text, text, scaling(2), metrics={text: text + "\0"}, data_version=text)
    (entry,) = registry.list(text)
    assert (entry.name, entry.version, entry.data_version, entry.metrics) == (text, text, text, {text: text + "\0"})
    assert factor_of(registry.load(text, text)) == 2


@pytest.mark.parametrize(
    "change",
    [
        {"name": " "},
        {"name": "a\0"},
        {"version": 1.10},
        {"version": None},
        {"metrics": {"auc": float("nan")}},
        {"metrics": {"model": object()}},
        {"metrics": 0.9},
        {"model": "model.basalt"},
    ],
)
def test_bad_arguments_write_nothing(tmp_path, change):
    registry = sql.Registry(tmp_path / "models.db")
    with pytest.raises(bc.ParameterError):
        registry.register(**{"name": "a", "version": 1, "model": scaling(2), **change})
    assert not list(tmp_path.iterdir())


def test_reading_a_registry_that_does_not_exist_creates_nothing(place, tmp_path):
    registry = sql.Registry(place)
    for read in (registry.list, lambda: registry.load("a"), lambda: registry.delete("a", 1), registry.list):
        with pytest.raises(bc.ParameterError, match="there is no registry"):
            read()
    assert not list(tmp_path.iterdir())


def test_another_programs_database_is_left_as_it_is(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "shop.db")) as connection:
        connection.execute("CREATE TABLE orders (id)")
    before = (tmp_path / "shop.db").read_bytes()
    with pytest.raises(bc.ParameterError, match="there is no registry"):
        sql.Registry(tmp_path / "shop.db").list()
    assert (tmp_path / "shop.db").read_bytes() == before


def test_deleting(place):
    registry = sql.Registry(place)
    kept = [registry.register("ranker", 1, scaling(2)), registry.register("other", 2, scaling(3))]
    registry.register("ranker", 2, scaling(4))
    registry.delete("ranker", "2")
    assert (registry.list(), factor_of(registry.load("ranker"))) == (kept, 2)
    with pytest.raises(bc.ParameterError, match="no version '2' of 'ranker'"):
        registry.delete("ranker", 2)
    registry.register("ranker", 2, scaling(5))
    assert factor_of(registry.load("ranker")) == 5


def test_of_writers_that_race_to_a_new_registry_one_wins(place):
    writers = 4
    together, models = threading.Barrier(writers, timeout=60), [scaling(index) for index in range(writers)]

    def write(index):
        together.wait()
        registry = sql.Registry(place)
        together.wait()
        try:
            return registry.register("ranker", 1, models[index], metrics={"writer": index})
        except bc.ParameterError as error:
            return str(error)

    with ThreadPoolExecutor(writers) as pool:
        results = list(pool.map(write, range(writers)))
    (winner,) = sql.Registry(place).list()
    assert results.pop(winner.metrics["writer"]) == winner
    assert all("version '1' of 'ranker' is already registered" in result for result in results)
    assert factor_of(sql.Registry(place).load("ranker")) == winner.metrics["writer"]


DIES_BEFORE_COMMIT = """
import contextlib, os, sys, numpy as np, basalt_compile as bc
registry = bc.sql.Registry(sys.argv[1])
transaction = registry._transaction

@contextlib.contextmanager
def dying(**options):
    with transaction(**options) as execute:
        yield execute
        print(*execute("SELECT count(*) FROM basalt_models").fetchone(), flush=True)
        os._exit(0)

registry._transaction = dying
registry.register("ranker", 2, bc.Graph([], bc.parameter(np.random.rand(2_000_000))))  # more than SQLite's cache
"""


def test_a_writer_that_dies_leaves_nothing(place):
    registry = sql.Registry(place)
    first = registry.register("ranker", 1, scaling(2))
    assert run_python("-c", DIES_BEFORE_COMMIT, place).strip() == "2"
    assert registry.list() == [first]
    registry.register("ranker", 2, scaling(3))
    assert factor_of(registry.load("ranker")) == 3


def test_a_connection_that_the_server_drops_leaves_nothing(postgres_url, postgres):
    registry, postgres.autocommit = sql.Registry(postgres_url, create=True), True
    postgres.execute("""CREATE FUNCTION hang_up() RETURNS trigger LANGUAGE plpgsql AS
        'BEGIN PERFORM pg_terminate_backend(pg_backend_pid()); PERFORM pg_sleep(5); RETURN NEW; END'""")
    postgres.execute("CREATE TRIGGER hang_up AFTER INSERT ON basalt_models FOR EACH ROW EXECUTE FUNCTION hang_up()")
    with pytest.raises(bc.BasaltError, match="registry in PostgreSQL failed"):
        registry.register("ranker", 1, scaling(2))
    assert registry.list() == []
    postgres.execute("DROP TRIGGER hang_up ON basalt_models")
    assert registry.register("ranker", 1, scaling(2)) == registry.list()[0]


def test_reading_needs_no_right_to_write(postgres_url):
    sql.Registry(postgres_url).register("ranker", 1, scaling(2))
    assert factor_of(sql.Registry(postgres_url + "%20-cdefault_transaction_read_only%3Don").load("ranker")) == 2


def test_a_newer_schema_is_refused(place):
    registry = sql.Registry(place, create=True)
    with contextlib.closing((needs_module("psycopg") if "://" in place else sqlite3).connect(place)) as connection:
        connection.execute("UPDATE basalt_schema SET version = 99")
        connection.commit()
    with pytest.raises(bc.UnsupportedError, match="schema version 99"):
        sql.Registry(place)
    with pytest.raises(bc.UnsupportedError, match="schema version 99"):
        registry.register("ranker", 1, scaling(2))


def test_places_that_cannot_hold_a_registry(tmp_path):
    notes = tmp_path / "notes.txt"
    notes.write_text("not a database\n" * 100)
    for place in (notes, tmp_path, tmp_path / "absent" / "models.db"):
        with pytest.raises(bc.ParameterError, match="cannot open a registry"):
            sql.Registry(place)
    assert notes.read_text() == "not a database\n" * 100
    for place in (":memory:", "", "mysql://", "dbname=models", None):
        with pytest.raises(bc.ParameterError, match="a registry needs"):
            sql.Registry(place)


def test_a_uri_never_becomes_the_name_of_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path, model = tmp_path / "my models.db", bc.Graph([], bc.constant(2))
    sql.Registry("file:my%20models.db?mode=rwc").register("net", 1, model)
    for place in (path, path.as_uri(), "sqlite:///my models.db?mode=ro", "sqlite:///file:my%20models.db?uri=true"):
        assert [entry.name for entry in sql.Registry(place).list()] == ["net"]
    with pytest.raises(bc.BasaltError, match="readonly"):
        sql.Registry(f"{path.as_uri()}?mode=ro").register("net", 2, model)
    refused = ["file:", "file::memory:?cache=shared", "file:a?mode=memory", "file:/a?vfs=memdb", "file://models.db"]
    for place in [*refused, "sqlite:a.db", "port=1 dbname=a", "jdbc:postgresql://", Path("postgresql:///a")]:
        with pytest.raises(bc.ParameterError, match="a registry needs"):
            sql.Registry(place)
    assert list(tmp_path.iterdir()) == [path]
    path.rename("file:old.db")
    assert len(sql.Registry("file:old.db").list()) == 1


def test_a_registry_of_schema_version_1_opens_whole(tmp_path):
    """Users hold files like this one, so it must never be made anew."""
    registry = sql.Registry(shutil.copy(Path(__file__).with_name("registry_v1.sqlite"), tmp_path))
    assert [(e.name, e.version, e.framework_version, e.data_version, e.metrics) for e in registry.list()] == [
        ("prices", "1", "0.1.0", "2024-06", {"rmse": 0.5}),
        ("prices", "2.0", "0.1.0", None, {}),
    ]
    assert bc.compile(registry.load("prices", 1))([[10, 1]]) == 12
    assert registry.load("prices")([[10, 1]]) == 34
    registry.register("prices", 3, scaling(2))
    assert factor_of(registry.load("prices")) == 2
    registry.delete("prices", 3)
    assert registry.load("prices")([[10, 1]]) == 34


def test_a_malformed_url_does_not_show_its_password():
    needs_module("psycopg")
    url = "postgresql://user:100%secret@127.0.0.1/models"
    with pytest.raises(bc.ParameterError, match="percent-encode") as caught:
        sql.Registry(url)
    assert "secret" not in "".join(traceback.format_exception(caught.value))
