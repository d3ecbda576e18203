"""From a call of a node function on values to the values of its results."""

from __future__ import annotations

from collections.abc import Container, Sequence

from basalt_compile import autodiff
from basalt_compile.frontend.eager import forms, values
from basalt_compile.frontend.eager.forms import Form
from basalt_compile.frontend.eager.values import Origin, Update, Value
from basalt_compile.graph import dtypes, shapes, walk
from basalt_compile.graph.node import Family, Node
from basalt_compile.native.context import Context, common_context
from basalt_compile.ops import arithmetic, indexing, leaves, scan, views


def needs_input(root: Node, given: Container[Node] = (), missing: Container[Node] = ()) -> bool:
    """Whether a node depends on an input, a named size, a loop's step or a `missing` node, beyond the `given` ones."""
    seen, stack = {root}, [root]
    while stack:
        if (node := stack.pop()) in given:
            continue
        if node in missing or node.op is leaves.INPUT or not shapes.is_static(node.shape) or node.op is leaves.SIZE:
            return True
        fresh = [operand for operand in node.inputs if operand not in seen]
        seen.update(fresh)
        stack += fresh
    return bool(scan.free_variables(root))


def slices_as_data(root: Node) -> Node:
    """A node whose slices start at run-time positions, so that a loop over `data[i : i + 32]` compiles once."""

    def rule(node: Node) -> Node:
        if node.op is not views.SLICE or node.count == 0:
            return node
        axis, start, length, step = (node.attrs[key] for key in ("axis", "start", "length", "step"))
        positions = leaves.iota(length) * step + leaves.constant([start], dtypes.INT64)
        return indexing.GATHER.make(node.inputs[0], positions, axis=axis)

    return walk.rewrite([root], rule)[0]


class Trace:
    """One result of a call over stand-ins, ready to be applied to any values of their shapes and dtypes.

    `template` is what `compile` would see. `computed` is an equal node for reading, if that should differ.
    """

    def __init__(self, template: Node, stand_ins: Sequence[Node], computed: Node | None = None) -> None:
        self._origin = Origin(template, stand_ins)
        self._places = {node: place for place, node in enumerate(stand_ins)}
        self.unchanged = self._places.get(template)  # the argument that is itself the result, if one is
        self.is_view = all(
            node.op.family is Family.VIEW for node in walk.ordered([template]) if node not in stand_ins[:1]
        )
        self._captured: list[Value] = []
        self.context: Context | None = None  # of the variables that it captures, whose snapshots are of this moment
        plain, updates = forms.without_updates(computed or template)
        self._form, self._picks = self._abstracted(plain)
        self._updates = [(self._place(state), *self._abstracted(value)) for state, value in updates]

    def _place(self, source: Node) -> int:
        if source not in self._places:
            array = leaves.constant_value(source)
            if array is None:
                self.context = common_context([self.context, source.attrs["variable"].context])
            self._places[source] = len(self._places)
            self._captured.append(values.snapshot(source) if array is None else values.data(array, source))
        return self._places[source]

    def _abstracted(self, node: Node) -> tuple[Form, list[int]]:
        form, sources = forms.abstracted(node)
        return form, [self._place(source) for source in sources]

    def apply(self, arguments: Sequence[Value], context: Context | None) -> Value:
        """The result for these arguments. Nothing is computed yet."""
        form, pool = self._form, [*arguments, *self._captured]
        operands = [pool[place] for place in self._picks]
        value = Value(form.spec, None, form, operands)
        value.origin, value.arguments = self._origin, arguments
        if self._updates:
            value.updates = [Update(pool[at], rule, [pool[i] for i in picks]) for at, rule, picks in self._updates]
        if context and any([operands[index].differentiable for index in form.flows]):  # noqa: C419
            value.differentiable = True
            values.tape_of(context).values.add(value)
        return value


def cut(node: Node, operands: Sequence[Node]) -> Trace:
    """The trace of a node that has already been built from these operands."""
    stand_ins = forms.stand_ins([(operand.shape, operand.dtype) for operand in operands])
    replacements = dict(zip(operands, stand_ins, strict=True))
    for operand, stand_in in zip(operands, stand_ins, strict=True):
        if operand.op is views.TRANSPOSE:  # a second transpose would have reached past this one
            replacements.setdefault(operand.inputs[0], views.transpose(stand_in, shapes.inverse(operand.attrs["axes"])))
    return Trace(walk.substitute([node], replacements)[0], stand_ins)


def gradients(y: Value, wrt: Sequence[Value | Node], context: Context | None) -> list[Value]:
    """The gradients of `y` as values. A variable's node in `wrt` stands for all of its snapshots."""
    numbers = values.ordered([y], lambda value: value.operands)
    known = [value for value in numbers if value.form is None]
    stand_ins = forms.stand_ins([value.spec for value in known])
    nodes = values.composed(numbers, dict(zip(known, stand_ins, strict=True)))
    groups = [[nodes[value] for value in numbers if each in (value, value.form or value.node)] for each in wrt]
    shares = iter(autodiff.grad(nodes[y], [node for group in groups for node in group]))
    results = []
    for each, group in zip(wrt, groups, strict=True):
        shape, dtype = each.spec if isinstance(each, Value) else (each.shape, each.dtype)
        total = arithmetic.add_all([next(shares) for _ in group] or [views.full(shape, 0, dtype)])
        results.append(Trace(total, stand_ins).apply(known, context))
    return results
