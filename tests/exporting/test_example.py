import re

from tests.support import ROOT, run_python


def test_a_last_layer_is_fine_tuned_from_c():
    printed = run_python(ROOT / "examples" / "fine_tune_from_c.py")
    before, after, back = map(float, re.findall(r"\d\.\d+", printed))
    assert before < 0.8
    assert after > 0.95
    assert back == after
