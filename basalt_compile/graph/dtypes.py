"""The element types, and how they combine."""

from __future__ import annotations

from typing import Any, TypeAlias

import ml_dtypes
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
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT16: DType = np.dtype("float16")
FLOAT32: DType = np.dtype("float32")
FLOAT64: DType = np.dtype("float64")

NARROW_FLOATS = (FLOAT16, BFLOAT16)  # only for storage

_INTEGERS = tuple(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64))
_NAMES = ("bool", "bfloat16", "float16", "float32", "float64", *_INTEGERS)
SUPPORTED: dict[str, DType] = {name: np.dtype(name) for name in _NAMES}
_CANONICAL = {dtype.newbyteorder(order): dtype for dtype in SUPPORTED.values() for order in ("<", ">")}


def is_float(dtype: DType) -> bool:
    """Whether a dtype is of real floats. NumPy's kind does not tell, since that of bfloat16 is "V"."""
    return dtype.kind == "f" or dtype.type is ml_dtypes.bfloat16


def is_real(dtype: DType) -> bool:
    """Whether a dtype is of bools, integers or real floats."""
    return dtype.kind in "biu" or is_float(dtype)


def float_limits(dtype: DType) -> Any:
    """`np.finfo`, which not every release of NumPy has for bfloat16."""
    return ml_dtypes.finfo(dtype)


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
    floats = [dtype for dtype in dtypes if is_float(dtype)]
    if floats:
        widest = max(floats, key=lambda dtype: dtype.itemsize)
        return FLOAT32 if widest.itemsize == 2 and len(set(floats)) > 1 else _CANONICAL[widest]
    if is_float(result := np.result_type(*dtypes)):
        raise ParameterError("no integer type holds both uint64 and signed values: convert one side with astype")
    return _CANONICAL[result]


def floating(dtype: DType) -> DType:
    """The dtype of a function such as exp: a float's own, and float32 for the rest."""
    return dtype if is_float(dtype) else FLOAT32


def computing(dtype: DType) -> DType:
    """The dtype in which arithmetic is done: floats of 16 bits are only for storage."""
    return FLOAT32 if dtype in NARROW_FLOATS else dtype


def extremes(dtype: DType) -> tuple[Any, Any]:
    """The lowest and the highest value, infinities included."""
    if is_float(dtype):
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
        if str(getattr(data, "dtype", "")) == "torch.bfloat16":  # which PyTorch does not hand to NumPy
            return to_array(data.float(), dtype, what=what)
        raise ParameterError(f"{what} is not an array of numbers: {error}") from error
    if not is_real(array.dtype):
        raise ParameterError(f"{what} must hold real numbers of at most 64 bits, but its dtype is {array.dtype}")
    if hasattr(data, "mask") and isinstance(data, np.ma.MaskedArray) and np.ma.is_masked(data):  # np.ma loads slowly
        raise ParameterError(f"{what} has masked values: give them a value with .filled()")
    wanted = as_dtype(dtype if dtype is not None else FLOAT32 if is_float(array.dtype) else array.dtype)
    with np.errstate(all="ignore"):
        converted: Array = np.require(array, wanted, ("C", "A", "E"))
        if wanted != array.dtype and not (is_float(wanted) and is_float(array.dtype)):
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
    if is_float(dtype) and np.isinf(converted).any():
        given = np.asarray(data)
        if (lost := given[np.isinf(converted) & np.isfinite(given)]).size:
            raise ParameterError(f"{what} must be {dtype}, which cannot hold {lost[0]}")
    return converted
