"""What is public is kept for good. After adding to it, run this file as a module to rewrite the list."""

import enum
import importlib
import inspect
from pathlib import Path

import typer

from basalt_compile import cli

LIST = Path(__file__).with_name("public_names.txt")
MODULES = ("", ".nn", ".optim", ".ml", ".sql", ".metrics", ".distributed", ".onnx_backend")


def signature(function):
    found = inspect.signature(function)
    parameters = [each.replace(annotation=each.empty) for each in found.parameters.values()]
    return str(found.replace(parameters=parameters, return_annotation=found.empty))


def class_lines(name, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("basalt_compile")]
    if issubclass(kind, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value!r}" for member in kind)
    elif issubclass(kind, Exception):
        yield f"{name} < {', '.join(base.__name__ for base in kind.__bases__)}"
    else:
        yield name + (signature(kind) if any("__init__" in vars(base) for base in ours) else "")
    for member in sorted({member for base in ours for member in vars(base) if not member.startswith("_")}):
        value = inspect.getattr_static(kind, member)
        if inspect.isfunction(value) or isinstance(value, staticmethod | classmethod):
            yield f"{name}.{member}{signature(getattr(kind, member))}"
        elif isinstance(value, property):
            yield f"{name}.{member}"


def public_lines():
    for suffix in MODULES:
        module = importlib.import_module(f"basalt_compile{suffix}")
        for member in sorted(module.__all__):
            name, value = f"bc{suffix}.{member}", getattr(module, member)
            if inspect.isclass(value):
                yield from class_lines(name, value)
            else:
                yield name + (signature(value) if callable(value) else "")
    for name, command in sorted(typer.main.get_command(cli._app).commands.items()):
        yield " ".join(["basalt", name, *(option for parameter in command.params for option in parameter.opts)])


def test_the_public_names_and_signatures_are_the_listed_ones():
    assert list(public_lines()) == LIST.read_text(encoding="utf-8").splitlines()


if __name__ == "__main__":
    LIST.write_text("".join(f"{line}\n" for line in public_lines()), encoding="utf-8")
