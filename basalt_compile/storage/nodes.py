"""Nodes as JSON, and back. The table lists each node after those that it needs; arrays are kept beside it."""

from __future__ import annotations

import dataclasses
import math
import struct
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from basalt_compile.errors import BasaltError, ClosedError, OutOfMemoryError, UnsupportedError
from basalt_compile.graph import dtypes, sizes, walk
from basalt_compile.graph.dtypes import Array
from basalt_compile.graph.node import OPS, Node
from basalt_compile.graph.rules import MAX_TERMS, RECORDS, DamageError, expect
from basalt_compile.graph.sizes import Atom, Clamped, Found, Quotient, Size, Symbolic
from basalt_compile.graph.validation import MAX_NODES
from basalt_compile.native.context import Context
from basalt_compile.native.variable import Variable, read_all
from basalt_compile.ops.effects import Switch
from basalt_compile.ops.leaves import Data, is_variable
from basalt_compile.storage import checks
from basalt_compile.storage.checks import field

MAX_DEGREE = 64  # the factors in one term of a size


class Writer:
    """Gathers the nodes, switches and arrays of one file."""

    def __init__(self) -> None:
        self._table: list[dict[str, Any]] = []
        self._numbers: dict[Node, int] = {}
        self._switches: dict[Switch, int] = {}
        self._sources: list[Array | Variable] = []

    def nodes(self, roots: Iterable[Node]) -> list[int]:
        """The numbers of these nodes in the table, to which they are added with all that they need."""
        roots = list(roots)
        for node in walk.ordered(roots, stop_at=self._numbers):
            if node not in self._numbers:
                self._add(node)
        return [self._numbers[root] for root in roots]

    def _add(self, node: Node) -> None:
        try:  # what could not be loaded is refused now, while the model still exists
            checks.check_application(node.op, node.inputs, {key: _plain(item) for key, item in node.attrs.items()})
        except DamageError as error:
            raise UnsupportedError(f"{node} cannot be saved: {error}") from error
        attrs = {key: self._value(value) for key, value in node.attrs.items()}
        if len(self._table) == MAX_NODES:
            raise UnsupportedError(f"a saved model has at most {MAX_NODES} nodes")
        self._numbers[node] = len(self._table)
        self._table.append({"op": node.op.name, "inputs": [self._numbers[x] for x in node.inputs], "attrs": attrs})

    def switch(self, switch: Switch) -> int:
        """The number of a layer's switch."""
        return self._switches.setdefault(switch, len(self._switches))

    def array(self, source: Array | Variable) -> str:
        """The key under which an array, or a variable's value, is stored."""
        if source.dtype.name not in dtypes.SUPPORTED:
            raise UnsupportedError(f"an array of {source.dtype} cannot be saved")
        self._sources.append(source)
        return str(len(self._sources) - 1)

    def _atom(self, atom: Atom) -> Any:
        if isinstance(atom, Found):
            return {"found": [self.nodes([atom.source])[0], atom.label, self._value(atom.most)]}
        if isinstance(atom, Quotient):
            return {"quotient": [self._value(atom.dividend), self._value(atom.divisor)]}
        return {"clamped": self._value(atom.size)} if isinstance(atom, Clamped) else atom

    def _value(self, value: Any) -> Any:
        match value := _plain(value):
            case float() if not math.isfinite(value):
                return {"float": struct.pack(">d", value).hex()}
            case None | int() | float() | str():
                return value
            case tuple():
                return list(map(self._value, value))
            case np.dtype():
                return {"dtype": value.name}
            case Symbolic():
                return {"size": [[factor, *map(self._atom, monomial)] for monomial, factor in value.terms]}
            case Node():
                return {"node": self.nodes([value])[0]}
            case Data():
                return {"data": self.array(value.array)}
            case Variable():
                fields = {"array": self.array(value), "name": value.name, "frozen": bool(value.frozen)}
                return {"variable": fields | ({"role": value.role} if value.role else {})}
            case Switch():
                return {"switch": self.switch(value)}
        return self._record(value)

    def _record(self, value: Any) -> Any:
        if type(value) not in RECORDS.values():
            raise UnsupportedError(f"an attribute of the type {type(value).__name__} cannot be saved")
        fields = {each.name: self._value(getattr(value, each.name)) for each in dataclasses.fields(value) if each.init}
        return {"record": {"class": type(value).__name__, "fields": fields}}

    def parts(self) -> tuple[list[dict[str, Any]], list[Switch], list[Array | Node]]:
        """The table, the switches, and for each key its array or the node of its variable, which is not read."""
        nodes = {node.attrs["variable"]: node for node in self._numbers if is_variable(node)}
        return self._table, list(self._switches), [nodes[x] if isinstance(x, Variable) else x for x in self._sources]

    def finish(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """The tables and the arrays. All variables are read at one moment, so a running step cannot tear them."""
        values = iter(read_all([source for source in self._sources if isinstance(source, Variable)]))
        arrays = [next(values) if isinstance(source, Variable) else source for source in self._sources]
        tables = {"nodes": self._table, "switches": [bool(switch.pinned) for switch in self._switches]}
        return tables, {str(key): array for key, array in enumerate(arrays)}


def _plain(value: Any) -> Any:
    """An attribute with Python's numbers in the place of NumPy's."""
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    return value.item() if isinstance(value, np.integer | np.floating | np.bool_) else value


class Reader:
    """Rebuilds the nodes of one file, checking each. Variables are made in `context`."""

    def __init__(self, table: list[Any], switches: list[Switch], arrays: dict[str, Any], context: Context) -> None:
        self._arrays, self._context, self.switches = arrays, context, switches
        self.shared: dict[str, Any] = {}  # what several models of the file refer to, once it is built
        self._nodes: list[Node] = []
        expect(len(table) <= MAX_NODES, f"it has {len(table)} nodes, over the limit of {MAX_NODES}")
        for number, entry in enumerate(table):
            name = field(entry, "op", str)
            try:
                self._nodes.append(self._build(name, entry))
            except (ClosedError, OutOfMemoryError):
                raise
            except (DamageError, BasaltError, RecursionError) as error:
                raise DamageError(f"node {number} ({name[:40]!r}): {error}") from error

    def _build(self, name: str, entry: Mapping[str, Any]) -> Node:
        expect(name in OPS, "there is no such primitive; a newer Basalt may have it")
        operands = self.nodes(field(entry, "inputs", list))
        attrs = {key: self._value(value) for key, value in field(entry, "attrs", dict).items()}
        checks.check_application(OPS[name], operands, attrs)
        return OPS[name].make(*operands, **attrs)

    def nodes(self, numbers: Iterable[Any]) -> list[Node]:
        """The nodes with these numbers."""
        return [numbered(self._nodes, number) for number in numbers]

    def array(self, key: Any) -> Any:
        """An array. Each can be taken once, so that a small file cannot ask for much memory."""
        expect(isinstance(key, str) and key in self._arrays, "an array is missing")
        return self._arrays.pop(key)

    def _atom(self, atom: Any) -> Size:
        match atom:
            case str() if atom:
                size: Size = sizes.named(atom)
            case {"quotient": [dividend, divisor]}:
                size = sizes.floor_divide(self._size(dividend), self._size(divisor))
            case {"found": [number, str(label), most]} if label:
                source = numbered(self._nodes, number)
                expect((source.shape, source.dtype) == ((), dtypes.INT64), f"{source} is not a count")
                size = sizes.named(Found(source, label, None if most is None else self._size(most)))
            case {"clamped": inner}:
                size = sizes.maximum(self._size(inner), 0)
            case _:
                raise DamageError("a size has an unknown part")
        expect(isinstance(size, Symbolic) and len(size.terms) == 1, "a size is not in its simplest form")
        return size

    def _size(self, encoded: Any) -> Size:
        size = self._value(encoded)
        expect(checks.conforms(size, Size), "a size is not a number")
        return size

    def _term(self, term: list[Any]) -> Size:
        expect(0 < len(term) <= MAX_DEGREE, "a size has a term with too many or too few factors")
        expect(isinstance(term[0], int), "a size has a term with no coefficient")
        return self._size(term[0]) * sizes.product(map(self._atom, term[1:]))

    def _value(self, value: Any) -> Any:
        match value:
            case int() if not -(2**63) <= value < 2**64:
                raise DamageError("an integer has over 64 bits")
            case None | int() | float() | str():
                return value
            case list():
                return tuple(map(self._value, value))
            case {"float": str(bits)} if len(bits) == 16 and set(bits) <= set("0123456789abcdef"):
                return struct.unpack(">d", bytes.fromhex(bits))[0]
            case {"dtype": str(name)} if name in dtypes.SUPPORTED:
                return dtypes.SUPPORTED[name]
            case {"size": terms} if checks.conforms(terms, list[list[Any]]) and len(terms) <= MAX_TERMS:
                return sum(map(self._term, terms))
            case {"node": number}:
                return numbered(self._nodes, number)
            case {"data": key}:
                return Data(self.array(key))
            case {"variable": {"array": key, "name": None | str() as name, "frozen": bool(frozen), **rest}}:
                if isinstance(source := self.array(key), Variable):
                    return source
                role: Any = rest.get("role")
                expect(role in (None, "dense", "table"), "a variable has an unknown role")
                variable = Variable.holding(self._context, source, name)
                variable.frozen, variable.role = frozen, role
                return variable
            case {"switch": number}:
                return numbered(self.switches, number)
            case {"record": {"class": str(name), "fields": dict(fields)}} if name in RECORDS:
                values = {key: self._value(item) for key, item in fields.items()}
                return checks.checked_call(RECORDS[name], (), values)
        raise DamageError("an attribute is of no known kind")


def numbered(table: list[Any], number: Any) -> Any:
    """The entry of a table to which a file refers."""
    expect(checks.conforms(number, int) and 0 <= number < len(table), "a reference leads nowhere")
    return table[number]
