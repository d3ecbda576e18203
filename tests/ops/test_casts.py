import numpy as np

import basalt_compile as bc


def test_a_cast_to_float32_and_back_rounds():
    """GCC 12 drops both casts when it vectorises two columns together."""
    x, data = bc.input("x", ("n", 2), "float64"), np.full((3, 2), 0.1)
    result = bc.compile([x], x.astype("float32").astype("float64") / np.array([3.0, 4.0]))(data)
    np.testing.assert_array_equal(result, data.astype("float32") / np.array([3.0, 4.0]))
