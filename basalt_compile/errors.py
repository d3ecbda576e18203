"""Basalt's exceptions, and the status codes that they share with the generated C."""

from __future__ import annotations

import enum
import importlib
from types import ModuleType


class ErrorCode(enum.IntEnum):
    """A status, as C returns it."""

    OK = 0
    INVALID_PARAMETER = -1
    SHAPE_MISMATCH = -2
    UNKNOWN_HANDLE = -3
    CONTEXT_CLOSED = -4
    GRAPH_ERROR = -5
    NATIVE_PANIC = -6
    OUT_OF_MEMORY = -7
    UNSUPPORTED_OPERATION = -8

    @property
    def description(self) -> str:
        """The code's meaning, in words."""
        return self.name.lower().replace("_", " ")

    @classmethod
    def from_code(cls, code: int) -> ErrorCode:
        """The member with this number; an unknown number counts as an invalid parameter."""
        try:
            return cls(code)
        except ValueError:
            return cls.INVALID_PARAMETER


class BasaltError(Exception):
    """The base of every error that Basalt raises."""

    code: ErrorCode = ErrorCode.NATIVE_PANIC

    @staticmethod
    def from_status(code: int, message: str | None = None) -> BasaltError:
        """The error for a status. A blank message becomes the description and the number."""
        known = ErrorCode.from_code(code)
        if message is None or not message.strip():
            message = f"{known.description} ({int(code)})"
        error = _CLASSES.get(known, BasaltError)(message)
        error.code = known
        return error


class ParameterError(BasaltError, ValueError):
    """An argument, a dtype, a feed or an index is not valid."""

    code = ErrorCode.INVALID_PARAMETER


class ShapeError(BasaltError, ValueError):
    """Shapes do not fit together."""

    code = ErrorCode.SHAPE_MISMATCH


class ClosedError(BasaltError):
    """A context or a session was used after it was closed."""

    code = ErrorCode.CONTEXT_CLOSED


class GraphError(BasaltError):
    """A graph cannot be built or run as it stands, or a training step would not be finite."""

    code = ErrorCode.GRAPH_ERROR


class CompileError(BasaltError):
    """The C compiler is missing or failed, or its output cannot be loaded."""

    code = ErrorCode.NATIVE_PANIC


class OutOfMemoryError(BasaltError, MemoryError):
    """The context's memory limit, or the machine's memory, is exhausted."""

    code = ErrorCode.OUT_OF_MEMORY


class UnsupportedError(BasaltError, NotImplementedError):
    """Basalt refuses something that it cannot do correctly."""

    code = ErrorCode.UNSUPPORTED_OPERATION


_CLASSES: dict[ErrorCode, type[BasaltError]] = {
    kind.code: kind
    for kind in (ParameterError, ShapeError, ClosedError, GraphError, OutOfMemoryError, UnsupportedError)
}


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which of Basalt's extras brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UnsupportedError(
            f"this needs {module}, which the '{extra}' extra installs: pip install \".[{extra}]\" in Basalt's checkout"
        ) from error
