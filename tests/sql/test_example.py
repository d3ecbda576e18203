from basalt_compile import sql
from tests.exporting.building import self_test
from tests.support import ROOT, run_python


def test_two_towers_from_the_table_to_an_export(place, tmp_path):
    url = [place] if "://" in place else []
    script = ROOT / "examples" / "two_towers_sql.py"
    run_python(script, *url, "--folder", tmp_path, "--rows", 3000, "--epochs", 4)
    (entry,) = sql.Registry(place if url else tmp_path / "two_towers.db").list()
    assert (entry.name, entry.version, entry.data_version) == ("two_towers", "1", "3000 pairs, up to 2999")
    assert entry.metrics["auc"] > 0.9
    self_test(tmp_path / "two_towers", "-O1")
