"""Reading a value's bits as another type of the same width."""

from __future__ import annotations

import numpy as np

from basalt_compile.errors import ParameterError, UnsupportedError
from basalt_compile.graph import dtypes
from basalt_compile.graph.dtypes import DType
from basalt_compile.graph.node import Node
from basalt_compile.ops.elementwise import Elementwise, cast, elementwise


def _reading(source: str, target: DType, c_type: str) -> Elementwise:
    """C allows a union to be written as one member and read as another."""
    expression = f"((union {{{{ {{t}} given; {c_type} read; }}}}){{{{ {{0}} }}}}).read"
    return elementwise(f"bits_as_{target}", lambda x: np.array(x).view(target), c={source: expression}, result=target)


_TO_BITS = {4: _reading("f", dtypes.UINT32, "uint32_t"), 8: _reading("f", dtypes.UINT64, "uint64_t")}
_FROM_BITS = {4: _reading("u", dtypes.FLOAT32, "float"), 8: _reading("u", dtypes.FLOAT64, "double")}


def bitcast(x: Node, dtype: DType) -> Node:
    """The bits of `x` as a dtype of the same width."""
    if x.dtype.itemsize != dtype.itemsize:
        raise ParameterError(f"bitcast: {x.dtype} and {dtype} differ in width")
    if x.dtype == dtype:
        return x
    if narrow := {x.dtype, dtype}.intersection(dtypes.NARROW_FLOATS):
        raise UnsupportedError(f"bitcast: {min(map(str, narrow))} is only for storage, so its bits cannot be read")
    bits = _TO_BITS[dtype.itemsize](x) if dtypes.is_float(x.dtype) else cast(x, f"u{dtype.itemsize}")
    return _FROM_BITS[dtype.itemsize](bits) if dtypes.is_float(dtype) else cast(bits, dtype)
