"""The element types, and how they combine."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from basalt_compile.errors import ParameterError

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = npt.NDArray[Any]

BOOL: DType = np.dtype("bool")
INT8: DType = np.dtype("int8")
INT32: DType = np.dtype("int32")
INT64: DType = np.dtype("int64")
UINT8: DType = np.dtype("uint8")
UINT32: DType = np.dtype("uint32")
UINT64: DType = np.dtype("uint64")
FLOAT16: DType = np.dtype("float16")
FLOAT32: DType = np.dtype("float32")
FLOAT64: DType = np.dtype("float64")

_NAMES = ("bool", "float16", "float32", "float64", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)))
SUPPORTED: dict[str, DType] = {name: np.dtype(name) for name in _NAMES}
_CANONICAL = {dtype.newbyteorder(order): dtype for dtype in SUPPORTED.values() for order in ("<", ">")}


def as_dtype(value: Any) -> DType:
    """The supported dtype that `value` names, in the machine's byte order."""
    try:
        if value is not None:
            return _CANONICAL[np.dtype(value)]
    except (TypeError, ValueError, SyntaxError, KeyError):
        pass
    raise ParameterError(f"the dtype {value!r} is not supported: use one of {', '.join(SUPPORTED)}")


def promote(*dtypes: DType) -> DType:
    """The dtype in which operands meet: NumPy's, except that integers never widen a float."""
    floats = [dtype for dtype in dtypes if dtype.kind == "f"]
    result = np.result_type(*(floats or dtypes))
    if result.kind == "f" and not floats:
        raise ParameterError("no integer type holds both uint64 and signed values: convert one side with astype")
    return _CANONICAL[result]


def floating(dtype: DType) -> DType:
    """The dtype of a function such as exp: a float's own, and float32 for the rest."""
    return dtype if dtype.kind == "f" else FLOAT32


def computing(dtype: DType) -> DType:
    """The dtype in which arithmetic is done: float16 is only for storage."""
    return FLOAT32 if dtype == FLOAT16 else dtype


def extremes(dtype: DType) -> tuple[Any, Any]:
    """The lowest and the highest value, infinities included."""
    if dtype.kind == "f":
        return -np.inf, np.inf
    if dtype.kind == "b":
        return False, True
    return np.iinfo(dtype).min, np.iinfo(dtype).max


def to_array(data: Any, dtype: Any = None, *, what: str = "the data") -> Array:
    """`data` as an aligned, contiguous array, copied only if need be.

    Floats may be rounded, and become float32 if no dtype is given. A cast that would change an integer is refused.
    """
    try:
        array = np.asarray(data)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ParameterError(f"{what} is not an array of numbers: {error}") from error
    if array.dtype.kind not in "biuf":
        raise ParameterError(f"{what} must hold real numbers of at most 64 bits, but its dtype is {array.dtype}")
    if isinstance(data, np.ma.MaskedArray) and np.ma.is_masked(data):
        raise ParameterError(f"{what} has masked values: give them a value with .filled()")
    wanted = as_dtype(dtype if dtype is not None else FLOAT32 if array.dtype.kind == "f" else array.dtype)
    with np.errstate(all="ignore"):
        converted: Array = np.require(array, wanted, ("C", "A", "E"))
        if wanted != array.dtype and not (wanted.kind == "f" and array.dtype.kind == "f"):
            changed = (converted.astype(array.dtype) != array) | (converted != array)
            if changed.any():
                raise ParameterError(
                    f"{what} must be {wanted}, and converting it from {array.dtype} would change the value "
                    f"{array[changed].flat[0]}: convert it yourself if that is what you want"
                )
    return converted


def to_stored(data: Any, dtype: DType, what: str) -> Array:
    """`to_array` for the new value of a variable, where a finite number must not be rounded to an infinity either."""
    converted = to_array(data, dtype, what=what)
    if dtype.kind == "f" and np.isinf(converted).any():
        given = np.asarray(data)
        if (lost := given[np.isinf(converted) & np.isfinite(given)]).size:
            raise ParameterError(f"{what} must be {dtype}, which cannot hold {lost[0]}")
    return converted
