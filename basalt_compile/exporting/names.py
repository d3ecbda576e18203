"""The names of an export. Each is made safe, or refused, here."""

from __future__ import annotations

import keyword
import re
import sys
from collections import Counter
from collections.abc import Iterable, Sequence

from basalt_compile.errors import ParameterError
from basalt_compile.kernels import spelling

# NAME.h and NAME.py would hide these from whatever is built or run in their folder.
_LIBRARIES = frozenset(
    re.findall(
        r"\w+",
        """alloca assert complex ctype endian errno features fenv float inttypes iso646 limits locale malloc math memory
        numpy pthread sched setjmp signal stdalign stdarg stdatomic stdbool stddef stdint stdio stdlib stdnoreturn
        string strings tgmath threads time uchar unistd wchar wctype""",
    )
)
# The words of C and C++ that have an underscore inside, as every public name has.
_RESERVED = re.compile(
    r"\w+_t|(and|or|xor|not)_eq|(const|static|dynamic|reinterpret)_cast|co_(await|return|yield)|static_assert"
    r"|thread_local|typeof_unqual|aligned_alloc|(at_)?quick_exit|timespec_get|va_(arg|copy|end|list|start)"
)
_PYTHON_METHODS = ("state", "save_state", "load_state", "reset_state", "set_learning_rate", "close")


def _check_identifier(name: object, what: str) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9]*(_[A-Za-z0-9]+)*", name):
        raise ParameterError(
            f"{what} becomes part of C identifiers, so it must be ASCII letters and digits, joined by single "
            f"underscores and beginning with a letter, not {name!r}"
        )
    if keyword.iskeyword(name):
        raise ParameterError(f"{what} cannot be {name!r}, which is a keyword of Python: choose another")


def check_given(name: str, functions: Iterable[str]) -> None:
    """Refuse names of an export and of its functions that C or Python could not use."""
    _check_identifier(name, "the name of an export")
    if name.lower() in _LIBRARIES or name in sys.stdlib_module_names:
        raise ParameterError(f"{name}.h or {name}.py would hide the library of that name: give the export another")
    for function in functions:
        _check_identifier(function, "the name of an exported function")
        if function in _PYTHON_METHODS:
            raise ParameterError(f"a function cannot be named {function!r}, which {name}.py needs: choose another")


def check_public(public: Sequence[str], private_code: str) -> None:
    """Refuse public names that repeat, or that C or the kernels use. The templates' own names have no underscore."""
    taken = set(re.findall(r"\w+", re.sub(r"/\*.*?\*/", "", private_code, flags=re.DOTALL)))
    for name, count in Counter(public).items():
        if count > 1 or name in taken or _RESERVED.fullmatch(name):
            raise ParameterError(f"the C name {name} is already in use: give the export or its function another name")


def arguments(prefix: str, names: Sequence[str | None], taken: Iterable[str]) -> list[str]:
    """Distinct identifiers for a function's inputs or outputs. The prefix keeps them from being keywords or macros."""
    used, result = set(taken), []
    for index, name in enumerate(names):
        identifier = f"{prefix}_{spelling.word(name or '', str(index))}"
        while identifier in used:
            identifier += f"_{index}"
        used.add(identifier)
        result.append(identifier)
    return result
