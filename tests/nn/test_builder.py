import numpy as np
import pytest

import basalt_compile as bc
from basalt_compile import nn


def test_many_inputs_and_outputs_in_any_order(rng):
    builder = nn.GraphBuilder().set_outputs("part", "sum").add_subset_vertex("part", "both", 1, 4)
    builder.add_merge_vertex("both", "sum", "b").add_add_vertex("sum", "forward", "a", "a")
    model = builder.add_layer("forward", nn.Linear(2, 2), "a").add_inputs("a", "b").build()
    a, b = bc.input("a", ("batch", 2)), bc.input("b", ("batch", 3))
    first, second = rng.random((4, 2)), rng.random((4, 3))
    part, total = bc.compile([a, b], model(b=b, a=a))(first, second)
    np.testing.assert_allclose(total, first @ model["forward"].weight.numpy() + 2 * first, atol=1e-6)
    np.testing.assert_allclose(part, np.hstack([total, second])[:, 1:4], atol=1e-6)
    assert list(model.state_dict()) == ["forward.weight", "forward.bias", "basalt_layout"]
    with pytest.raises(bc.ShapeError, match="in the node 'part'"):
        model(a, b[:, :1])


@pytest.mark.parametrize(
    ("inputs", "wires", "outputs", "cause"),
    [
        ("x", ["ax", "ax"], "a", "duplicate of 'a'"),
        ("x", ["xx"], "x", "duplicate of 'x'"),
        ("x", ["az"], "a", "'a' refers to the unknown node 'z'"),
        ("x", ["ax"], "z", "set_outputs refers to the unknown node 'z'"),
        ("x", ["axb", "ba"], "a", "cycle: 'a' -> 'b' -> 'a'"),
        ("x", ["a"], "a", "'a' has no inputs"),
        ("", ["ax"], "a", "graph has no inputs"),
        ("x", ["ax"], "", "no outputs"),
    ],
)
def test_a_bad_graph_names_its_cause(inputs, wires, outputs, cause):
    builder = nn.GraphBuilder().add_inputs(*inputs).set_outputs(*outputs)
    for letters in wires:
        builder.add_add_vertex(*letters)
    with pytest.raises(bc.GraphError, match=cause):
        builder.build()
