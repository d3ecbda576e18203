"""The command on tables, and on the files of the libraries that fitted the models."""

import io
import os
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier

import basalt_compile as bc
from basalt_compile.cli import main
from tests.ml.pumps import TABLE, THREE, VALUES
from tests.support import needs_module

CATEGORICAL = TABLE.astype({"site": "category", "maker": "category"})


@pytest.fixture
def basalt(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    TABLE.iloc[:, ::-1].to_csv("rows.csv", sep=";", decimal=",")

    def call(words, status=0):
        assert main(words.split()) == status, capsys.readouterr().err
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return call


def test_a_pickled_pipeline_scores_a_table_and_is_exported(basalt):
    columns = make_column_transformer((OneHotEncoder(), ["site", "maker"]), remainder="passthrough")
    model = make_pipeline(columns, DecisionTreeClassifier()).fit(TABLE, np.array(["01", "None", 'ü, "b"'])[THREE])
    Path("model.pkl").write_bytes(pickle.dumps(model))
    printed = basalt("run model.pkl rows.csv --run-pickled-code")
    assert pd.read_csv(io.StringIO(printed), dtype=str, na_filter=False).predict.tolist() == list(model.predict(TABLE))
    assert "agrees" in basalt("verify model.pkl rows.csv --run-pickled-code")
    assert "agrees" in basalt("verify model.pkl --run-pickled-code")  # on made-up codes, as others are refused
    assert "rows would be lost" in basalt("run model.pkl rows.csv -o rows.csv --run-pickled-code", 1)
    assert "decimal mark is '.'" in basalt("run model.pkl rows.csv --decimal . --run-pickled-code", 1)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("name", ["model.pkl", "model.json", "model.basalt"])
def test_a_pickle_is_not_loaded_without_the_flag(basalt, name):
    Path(name).write_bytes(pickle.dumps(MakesAFolder()))
    assert "--run-pickled-code" in basalt(f"run {name} rows.csv", 1)
    assert not Path("ran").exists()


def test_nor_is_one_inside_a_pytorch_program(basalt):
    torch = needs_module("torch")
    program = torch.export.export(torch.nn.ReLU(), (torch.ones(2),))
    program._example_inputs = (MakesAFolder(),), {}
    torch.export.save(program, "net.pt2")
    assert "--run-pickled-code" in basalt("inspect net.pt2", 1)
    assert not Path("ran").exists()


@pytest.mark.parametrize("name", ["model.json", "model.ubj"])
def test_xgboosts_file_stops_at_the_best_iteration(basalt, name):
    needs_module("treelite")
    options = {"n_estimators": 9, "n_jobs": 1, "enable_categorical": True, "early_stopping_rounds": 2}
    model = needs_module("xgboost").XGBClassifier(**options)
    model.fit(CATEGORICAL, THREE, eval_set=[(CATEGORICAL, THREE[::-1])], verbose=False).save_model(name)
    basalt(f"run {name} rows.csv --method predict_proba -o out.csv")
    assert list(pd.read_csv("out.csv")) == ["0", "1", "2"]
    np.testing.assert_allclose(pd.read_csv("out.csv"), model.predict_proba(CATEGORICAL), atol=1e-6)
    Path(name).write_bytes(Path(name).read_bytes()[:900])
    assert "not a whole model" in basalt(f"run {name} rows.csv", 1)


def test_lightgbms_file_and_parquet(basalt):
    needs_module("pyarrow")
    model = needs_module("lightgbm").LGBMRegressor(n_estimators=5, n_jobs=1, verbose=-1).fit(CATEGORICAL, VALUES)
    Path("model.txt").write_text(text := model.booster_.model_to_string(), newline="\r\n")
    CATEGORICAL.to_parquet("rows.parquet")
    for rows in ("rows.csv", "rows.parquet"):
        basalt(f"run model.txt {rows} -o out.parquet")
        np.testing.assert_allclose(pd.read_parquet("out.parquet").predict, model.predict(CATEGORICAL), atol=1e-12)
    Path("model.txt").write_text(text[: len(text) // 2])
    assert "cut short" in basalt("run model.txt rows.csv", 1)


def test_skl2onnx_defaults_score_a_table_and_verify(basalt):
    needs_module("onnxruntime")
    table = TABLE[["vib", "rpm"]].astype("float32")
    model = make_pipeline(make_column_transformer((StandardScaler(), list(table))), LogisticRegression())
    model.fit(table, np.array(["low", "None", "high"])[THREE])
    Path("model.onnx").write_bytes(needs_module("skl2onnx").to_onnx(model, table[:1]).SerializeToString())
    results = pd.read_csv(io.StringIO(basalt("run model.onnx rows.csv")), keep_default_na=False)
    assert list(results) == ["output0", "output1_None", "output1_high", "output1_low"]
    assert results.output0.tolist() == list(model.predict(table))
    assert "agrees with ONNX Runtime" in basalt("verify model.onnx rows.csv")


def test_a_table_feeds_any_graph_of_columns(basalt):
    vib, rpm = bc.input("vib", ("batch", 1), "float64"), bc.input("rpm", ("batch",), "int32")
    bc.save("two.basalt", bc.Graph([vib, rpm], {"double": vib * 2, "next": rpm + 1}))
    results = pd.read_csv(io.StringIO(basalt("run two.basalt rows.csv")))
    pd.testing.assert_frame_equal(results, pd.DataFrame({"double": TABLE.vib * 2, "next": TABLE.rpm.astype(int) + 1}))
    pair = bc.input("pair", ("batch", 2), "float64")
    bc.save("pair.basalt", bc.Graph([pair], pair[:, 0] / pair[:, 1]))
    np.testing.assert_allclose(
        np.loadtxt(basalt("run pair.basalt rows.csv --columns vib,rpm").split()[1:]), TABLE.vib / TABLE.rpm
    )
    image = bc.input("image", ("batch", 2, 3))
    bc.save("image.basalt", bc.Graph([image], image))
    assert "a table suits" in basalt("run image.basalt rows.csv", 1)
