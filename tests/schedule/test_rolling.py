"""On a microcontroller, chains roll: no line is computed twice, and the workspace is a few rows of each layer."""

import numpy as np

import basalt_compile as bc
from basalt_compile import program
from basalt_compile.targets import TARGETS


def built(inputs, outputs, *skipped):
    with program.using(target=TARGETS["cortex-m4"], skipped=frozenset(skipped)):
        function = bc.compile(inputs, outputs)
    return function, function._executable.program.run.schedule


def test_residual_layers_and_strides_roll_in_a_fraction_of_the_memory(rng):
    def conv(x, outputs, side, groups=1, **options):
        weight = bc.constant(rng.integers(-1, 2, (outputs, x.shape[1] // groups, side, side)), "float32")
        return bc.conv2d(x, weight, padding=side // 2, groups=groups, **options)

    x = bc.input("x", ("n", 3, 61, 20))
    first = conv(x, 8, 3).relu()
    second = conv(conv(first, 8, 5, groups=8), 8, 3) + first
    third = conv(conv(second, 4, 3, stride=2), 4, 3) + conv(second, 4, 1, stride=2)
    y = bc.max_pool2d(third, 2)
    (rolled, schedule), (whole, unchained) = built([x], y), built([x], y, "chain")
    assert all(link.span.low == link.span.high for chain in schedule.chains.values() for link in chain.links)
    assert schedule.memory.workspace_bytes({"n": 1}) * 3 < unchained.memory.workspace_bytes({"n": 1})
    for items in (0, 1, 3):
        images = rng.integers(-2, 3, (items, 3, 61, 20))
        np.testing.assert_array_equal(rolled(images), whole(images))


def test_what_is_away_from_the_peak_is_left_whole(rng):
    x = bc.input("x", (1, 4, 32, 32))
    y = x
    for outputs, stride in ((16, 1), (4, 4), (4, 1), (4, 1)):
        y = bc.conv2d(y, bc.constant(rng.normal(size=(outputs, y.shape[1], 3, 3)), "f"), padding=1, stride=stride)
    _, schedule = built([x], y)
    chained = [group in schedule.chains for phase in schedule.phases for group in phase if group.contraction]
    assert chained == [True, True, False, False]
