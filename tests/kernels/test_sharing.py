"""Steps that do the same thing share one kernel, which is compiled once."""

import numpy as np

import basalt_compile as bc
from basalt_compile import nn, optim
from basalt_compile.kernels.product.plans import Product


def kernels_of(function):
    return list(function._executable.program.module.kernels.values())


def test_more_equal_layers_need_no_more_products():
    def products(layers):
        x = bc.input("x", ("batch", 48))
        net = nn.Sequential(*(nn.Sequential(nn.Linear(48, 48), nn.Tanh()) for _ in range(layers)))
        function = bc.compile([x], net(x).mean(), optimizer=optim.AdamW(net.parameters()))
        return sum(isinstance(kernel.plan, Product) for kernel in kernels_of(function))

    assert products(4) == products(12)


def test_one_kernel_serves_other_buffers_and_other_entries_of_a_table(rng):
    table, xs = bc.input("table", (3, 4)), [bc.input(name, (40,)) for name in ("first", "second", "third")]
    function = bc.compile([table, *xs], [x * table[row, 3 - row] for row, x in enumerate(xs)])
    assert len(kernels_of(function)) == 1
    entries, values = rng.standard_normal((3, 4), "f"), rng.standard_normal((3, 40), "f")
    np.testing.assert_array_equal(function(entries, *values), values * entries[[0, 1, 2], [3, 2, 1]][:, None])


def test_an_entry_may_be_read_beside_others_of_its_buffer(rng):
    x, start = bc.input("x", (40, 40)), rng.integers(-4, 5, 40).astype("f")
    state = bc.parameter(start)
    outputs = [x[3] * x[5, 7], x[0, 1] * x[2, 3] + state, x @ x + x[4, 9]]
    function = bc.compile([x], outputs, updates={state: state * state[7]})
    a = rng.integers(-4, 5, (40, 40)).astype("f")
    for got, wanted in zip(function(a), [a[3] * a[5, 7], a[0, 1] * a[2, 3] + start, a @ a + a[4, 9]], strict=True):
        np.testing.assert_array_equal(got, wanted)
    np.testing.assert_array_equal(state.numpy(), start * start[7])
