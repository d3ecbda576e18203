"""What a loop kernel keeps from one walk over a row to the next."""

import numpy as np
import pytest
from scipy import special

import basalt_compile as bc
from tests.support import plans_of


def calls(function, name):
    """How many statements of the only kernel call a function."""
    (plan,) = plans_of(function)
    stages = [stage for _, parts in plan.points for _, point in parts for stage in point.stages]
    return sum(each.expression.startswith(name) for stage in stages for _, body in stage.bodies for each in body)


def test_a_softmax_divides_and_exponentiates_each_score_once(rng):
    x = bc.input("x", (3, 64))
    function = bc.compile([x], bc.softmax(x / 3 + 1))
    assert [calls(function, name) for name in ("vec_divide", "vec_exp")] == [1, 1]
    scores = rng.standard_normal(x.shape, "f")
    np.testing.assert_allclose(function(scores), special.softmax(scores.astype(float) / 3, -1), rtol=1e-6)


@pytest.mark.parametrize("shape", [(3, 64), (37, 531)])
def test_a_kept_value_is_computed_again_once_another_has_taken_its_place(shape, rng):
    x = bc.input("x", shape)
    function = bc.compile([x], bc.softmax(x / 3) * (x / 3))
    assert calls(function, "vec_exp")
    scores = rng.standard_normal(shape, "f")
    thirds = scores.astype(float) / 3
    np.testing.assert_allclose(function(scores), special.softmax(thirds, -1) * thirds, rtol=1e-6)
