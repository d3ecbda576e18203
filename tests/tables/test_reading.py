"""Files as people save them give the clean file's table, or an error that names the ambiguity."""

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.preprocessing import OneHotEncoder

import basalt_compile as bc
from tests.support import needs_module

TABLE = pd.DataFrame({"temp": [1234.5, np.nan, -3.0], "rpm": [900, 3280, 50], "site": ["Zürich", "None", "a, b"]})
CLEAN = 'temp,rpm,site\n1234.5,900,Zürich\n,3280,None\n-3,50,"a, b"\n'


def model_of(table):
    encoder = (OneHotEncoder(handle_unknown="ignore"), ["site"])
    return bc.from_sklearn(make_column_transformer(encoder, remainder="passthrough").fit(table), method="transform")


def unnamed(width):
    x = bc.input("x", ("batch", width))
    return bc.Graph([x], x)


MODEL = model_of(TABLE)


@pytest.fixture
def read(tmp_path):
    def call(content, model=MODEL, **options):
        (tmp_path / "rows.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return bc.read_table(tmp_path / "rows.csv", model, **options)

    return call


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "\n" + CLEAN.replace("\n", "\r \r"),
        "sep=;\n" + TABLE.to_csv(sep=";", index=False),
        TABLE.to_csv(sep=";", decimal=","),
        TABLE.to_csv(decimal=",", na_rep="NA"),
        TABLE.iloc[:, ::-1].to_csv(sep="\t", quoting=1),
        TABLE.to_csv(sep="|", float_format="%.6e", index=False),
        'Temp , RPM , site ,\n1234.5, 900, Zu\u0308rich ,\nn/a, 3280, None,\n−3, 50, "a, b",\n',
        "temp;rpm;site\n1.234,5;900;Zürich\n;3.280;None\n-3;50;a, b\n",
        "temp;rpm;site\n1\u00a0234,5;900;Zürich\n;3 280;None\n-3;50;a, b\n",
        CLEAN.replace("1234.5", '"1,234.5"').replace("3280", '"3,280"'),
    ],
)
def test_the_same_table(read, content):
    for table in (read(content), read(content, None, text="site")):
        found = table.rename(columns=str.lower)[list(TABLE)]
        pd.testing.assert_frame_equal(found, TABLE, check_dtype=False, check_exact=True)
        assert table.shape == TABLE.shape


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("temp;rpm;site\n1;3.280;None\n", r"line 2 has '3.280' in column 'rpm', which is ambiguous: 3.28 .* 3280"),
        ("temp\trpm\tsite\n1\t3,280\tNone\n", "ambiguous"),
        ('temp,rpm,site\n1,"3,280",None\n', "ambiguous"),
        ("temp,rpm,site\n1,900,None\n1,3.280,None\n", "line 3 .* ambiguous"),
        ("temp;rpm;site\n1.5;1;None\n1;2,5;None\n", "'2,5' .* '1.5' .* one decimal mark"),
        *((CLEAN.replace("-3", cell), "line 4 .* not a number") for cell in ("(3)", "3-", "1_0", "#DIV/0!", "3²", "-")),
        (CLEAN.replace("1234.5", "1234,5"), "line 2 has 4 fields"),
        (CLEAN + "7,8", "line 5 has 2 fields"),
        (CLEAN[:-3], "quote"),
        ("Pumps in May\n\n" + CLEAN, "title"),
        ("Pumps in May,,\n" + CLEAN, "title"),
        (CLEAN.replace("Zürich", "ZÜRICH."), "line 2 .* does not know, though it knows 'Zürich'"),
        (CLEAN.replace("\n,", "\n,,\n,"), "line 3 is empty"),
        (CLEAN + ",,\n", "line 5 is empty"),
        ("temp,temp,rpm,site\n1,2,3,None\n", "several columns named 'temp'"),
        ("a,b;c\n1,2;3\n", "',' or by ';'"),
        (CLEAN.encode("cp1252"), "not utf-8"),
        ("", "empty"),
    ],
)
def test_what_is_unclear_is_named(read, content, cause):
    with pytest.raises(bc.ParameterError, match=f"rows.csv: .*{cause}"):
        read(content)


def test_options_settle_it(read):
    text = "temp;rpm;site\n1;3.280;zürich\n;;\n1;2;None\n".encode("cp1252")
    options = {"encoding": "cp1252", "exact": True}
    assert read(text, decimal=",", empty_rows=False, **options).to_numpy().tolist() == [
        [1, 3280, "zürich"],
        [1, 2, "None"],
    ]
    np.testing.assert_array_equal(read(text, decimal=".", empty_rows=True, **options).rpm, [3.28, np.nan, 2])
    assert read("1 2 None\n", separator=" ", header=False).to_numpy().tolist() == [[1, 2, "None"]]


def test_numbers_keep_every_digit(read):
    values = np.random.default_rng(0).normal(size=(50, 2)) * [1e-9, 1e9]
    np.testing.assert_array_equal(read(pd.DataFrame(values).to_csv(header=["x1", "x2"]), unnamed(2)), values)
    assert read(f"f0,f1,f2\n{2**53 + 1},TRUE,1.125\n,,\n", unnamed(3)).astype(object).to_numpy().tolist() == [
        [2**53 + 1, 1, 1.125]
    ]


def test_labels_stay_as_they_are_written(read):
    labels = ["01", "001", "1", "None", "NA"]
    assert read("x,y\n" + "".join(f"0,{label}\n" for label in labels), None, text=-1).y.tolist() == labels
    for twins in (("ok", "OK"), ("1", "1.0")):
        content = "x,y\n0,{}\n0,{}\n".format(*twins)
        with pytest.raises(bc.ParameterError, match="spell them alike"):
            read(content, None, text="y")
        assert read(content, None, text="y", exact=True).y.tolist() == list(twins)


def test_a_category_comes_before_a_gap_and_keeps_its_spaces_and_zeros(read):
    model = model_of(pd.DataFrame({"site": ["NA", " a", "a", "007"], "x": 0}))
    sites = read("site,x\nNA,0\nNULL,0\n a,0\na,0\n007,0\nRome,0\n", model).site
    assert sites.fillna("gap").tolist() == ["NA", "gap", " a", "a", "007", "Rome"]
    with pytest.raises(bc.ParameterError, match="knows '007'"):
        read("site,x\n7,0\n", model)


def test_a_model_without_names_takes_columns_by_position(read):
    rows = [[0.5, 1, 2, 3], [4, 5, 6, 7]]
    table = pd.DataFrame(rows)
    for content in (
        table.to_csv(),
        table.to_csv(index=False),
        table.to_csv(header=False, index=False),
        table.add_prefix("x").to_csv(),
    ):
        assert read(content, unnamed(4)).to_numpy().tolist() == rows
    with pytest.raises(bc.ParameterError, match="may be in another order"):
        read("b,a\n1,2\n", unnamed(2))
    assert read("b,a\n1,2\n", unnamed(2), columns="*").to_numpy().tolist() == [[1, 2]]
    assert read("b,note,a\n1,ok,2\n", unnamed(2), columns=["a", "b"]).to_numpy().tolist() == [[2, 1]]
    with pytest.raises(bc.ParameterError, match="may name the columns"):
        read("2023,2024\n1,2\n", unnamed(2))
    with pytest.raises(bc.ShapeError, match="2 columns by position, but the file has 3"):
        read("id,a,b\n1,2,3\n", unnamed(2))
    with pytest.raises(bc.ParameterError, match="line 3 is empty"):
        read("a\n1\n\n2\n", unnamed(1))


@pytest.mark.parametrize("name", ["Na", "NA", "None", "inf", "True"])
def test_a_name_may_look_like_a_value(read, name):
    content = f"Mg,{name}\n4.5,13.5\n,14\n"
    assert read(content, None)[name].tolist() == [13.5, 14]
    assert read(content, unnamed(2), columns="*")[1].tolist() == [13.5, 14]
    assert read(f"Oslo,{name}\nLyon,1\n", None, text=0)[0].tolist() == ["Oslo", "Lyon"]


def test_parquet(tmp_path):
    needs_module("pyarrow")
    path = tmp_path / "rows.parquet"
    TABLE.astype({"temp": "float32"}).assign(day=pd.Timestamp(0)).set_index("site").to_parquet(path)
    pd.testing.assert_frame_equal(bc.read_table(path, MODEL), TABLE.astype({"temp": "float32"}))
    for dtype in (str, "category"):
        TABLE.assign(rpm="3.280").astype({"rpm": dtype}).to_parquet(path)
        with pytest.raises(bc.ParameterError, match="'rpm' holds text"):
            bc.read_table(path, MODEL)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(bc.ParameterError, match="not a whole Parquet file"):
        bc.read_table(path, MODEL)
