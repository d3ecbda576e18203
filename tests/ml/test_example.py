import numpy as np
from sklearn.datasets import load_iris

from tests.support import ROOT, run_python

EXAMPLE = ROOT / "examples" / "csv_to_c.py"


def test_with_no_arguments(tmp_path):
    output = run_python(EXAMPLE, cwd=tmp_path)
    assert "178 rows, 13 features, 3 classes" in output
    assert "C says 2, Python says 2" in output


def test_a_spreadsheets_file_with_text_labels_and_a_gap(tmp_path):
    iris = load_iris(as_frame=True)
    table = iris.data.assign(
        bed=["north", "south", None] * 49 + ["south"] * 3, species=np.array(["01", "001", "None"])[iris.target]
    )
    table.iloc[3, 1] = None
    table.to_csv(tmp_path / "iris.csv", sep=";", decimal=",", encoding="utf-8-sig", lineterminator="\r\n")
    output = run_python(EXAMPLE, "iris.csv", "--categories", "bed", cwd=tmp_path)
    assert "150 rows, 5 features, 3 classes" in output
    assert "C says None, Python says None" in output


def test_a_file_with_no_header(tmp_path):
    (tmp_path / "rows.csv").write_text("".join(f"{i}.5,{'uv'[i % 2]},{'ab'[i % 2]}\n" for i in range(20)))
    output = run_python(EXAMPLE, "rows.csv", "--categories", "1", cwd=tmp_path)
    assert "20 rows, 2 features, 2 classes" in output
    assert "C says b, Python says b" in output
