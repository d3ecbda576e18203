from xml.etree import ElementTree

import basalt_compile as bc
from basalt_compile import nn


def test_summary():
    x, net = bc.input("x", ("batch", 30)), nn.Sequential(nn.Linear(30, 40).freeze(), nn.ReLU(), nn.Linear(40, 2))
    lines = [" ".join(line.split()) for line in bc.Graph(x, {"logits": net(x)}).summary().splitlines()]
    assert lines[:2] == ["input x float32[batch, 30]", "frozen 0.weight float32[30, 40] 1,200"]
    assert "output logits float32[batch, 2]" in lines
    assert lines[-2].startswith("1,322 parameters (82 trainable)")


def test_names_stay_text():
    x = bc.input('<b>"\\&\n', (2,))
    graph = bc.Graph(x, [x * 2, bc.constant(1.0), bc.full((2,), 3.0)])
    texts = [item.text for item in ElementTree.fromstring(graph._repr_svg_()).findall(".//{*}text")]
    assert {'<b>"\\&\\n', "multiply 2", "output 2"} <= set(texts)
    assert r'n0 [label="<b>\"\\&amp;\\n\nfloat32[2]"' in graph.to_dot()
    assert "n0 -> n1;" in graph.to_dot()


def test_a_deep_graph_has_dot_but_no_picture():
    y = x = bc.input("x", ())
    for _ in range(2000):
        y = y + x
    graph = bc.Graph(x, y)
    assert graph.to_dot().count("->") == 4001
    assert graph._repr_svg_() is None
