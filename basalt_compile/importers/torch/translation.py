"""Running PyTorch code on fake tensors, and building a node for each operator that it calls.

An operator with a converter is taken whole. Any other is decomposed on the spot, and its parts come back here.
"""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from basalt_compile.errors import BasaltError, ErrorCode, UnsupportedError
from basalt_compile.graph import dtypes
from basalt_compile.graph.node import Node
from basalt_compile.importers.torch import markers
from basalt_compile.importers.torch.converters import fourier
from basalt_compile.importers.torch.memory import Memory, Missing, Value
from basalt_compile.importers.torch.registry import Call, Operator, Rule, rules_for
from basalt_compile.importers.torch.symbols import SYMBOLIC, Symbols
from basalt_compile.ops import effects, views
from basalt_compile.ops.elementwise import as_node, cast, common_dtype
from basalt_compile.passes.computation import Check

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
# Options that a result's dtype and shape already tell, or that say only where its elements lie.
_SETTLED = frozenset(
    ("dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "requires_grad", "generator")
)
_TAKES_NODES = re.compile(
    "number|Tensor|^int index$|(start|end)$"
)  # parameters, by type and name, that may depend on data
_TAKES_LENGTHS = re.compile(r" (\w*size|shape|split_sizes|repeats|length|k|n|m|steps|num_classes)$")


def tensors_in(tree: Any) -> list[torch.Tensor]:
    """The tensors among arguments or results."""
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def combined(values: Iterable[Any]) -> Missing | None:
    """All that is missing among these values."""
    problems = [problem for value in values if isinstance(value, Missing) for problem in value.problems]
    return Missing(tuple(dict.fromkeys(problems))) if problems else None


def first_line(error: BaseException) -> str:
    """What an error of PyTorch's says, without the pages of advice."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def shares_storage(a: torch.Tensor, b: Any) -> bool:
    """Whether two tensors are views of the same memory."""
    dense = isinstance(b, torch.Tensor) and a.layout == b.layout == torch.strided
    return dense and a.untyped_storage()._cdata == b.untyped_storage()._cdata


def _parameters(operator: Operator) -> list[tuple[str, str]]:
    return [(each.name, str(each.type)) for each in operator._schema.arguments if not each.is_out]


@functools.cache
def _functional(operator: Operator) -> Operator | None:
    """The operator that returns what this one writes in place, or into `out`."""
    namespace, _, name = operator._schema.name.partition("::")
    if not any(each.is_out for each in operator._schema.arguments):
        name = name.removesuffix("_") if name.endswith("_") else ""
    for candidate in (name, f"{name}_functional") if name else ():
        packet = getattr(getattr(torch.ops, namespace), candidate, None)
        for overload in (getattr(packet, each) for each in (packet.overloads() if packet else ())):
            wanted, found = _parameters(operator), _parameters(overload)
            extra = {name for name, _ in found[len(wanted) :]}  # a factory's `out` form has no dtype or device
            if found[: len(wanted)] == wanted and extra <= _SETTLED and not overload._schema.is_mutable:
                return overload
    return None


def _written_arguments(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    schema = operator._schema.arguments
    given = dict(zip((each.name for each in schema), args, strict=False)) | dict(kwargs)
    return tensors_in([given.get(each.name) for each in schema if each.alias_info and each.alias_info.is_write])


def _is_complex(operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    kinds = (getattr(leaf, "dtype", leaf) for leaf in pytree.tree_leaves((args, kwargs)))
    return operator is aten.polar.default or any(
        isinstance(x, complex) or (isinstance(x, torch.dtype) and x.is_complex) for x in kinds
    )


def _is_composite(operator: Operator) -> bool:
    known = torch._C._dispatch_has_kernel(operator.name())
    return _COMPOSITE in operator.py_kernels or (known and operator.has_kernel_for_dispatch_key(_COMPOSITE))


def _pytorchs_decomposition(operator: Operator) -> Rule | None:
    """The composite form comes first, since it is what PyTorch itself differentiates."""
    if _is_composite(operator):
        return operator.decompose
    return decomposition_table.get(operator) or getattr(operator, "impl_aten", None)


def has_a_way(operator: Operator) -> bool:
    """Whether anything is known of how to import an operator."""
    return bool(any(rules_for(operator)) or _pytorchs_decomposition(operator) or _functional(operator))


class Translation(TorchDispatchMode):
    """While it runs, `memory` follows the value of every tensor."""

    def __init__(
        self, fake_mode: Any, symbols: Symbols, new_key: Callable[[], Node], *, retraces: bool = False
    ) -> None:
        super().__init__()
        self.fake_mode, self.symbols, self.new_key = fake_mode, symbols, new_key
        self._retraces = retraces  # whether the caller traces again when a number that was taken as fixed changes
        self.memory = Memory()
        self.checks: list[Check | Missing] = []  # what the program asserts
        self.place: Callable[[], str] = str  # where in the user's model the present operator is
        self._open: list[Operator] = []  # those being decomposed, from the outermost

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Follow the operators of a block. Below autograd, composite operators arrive whole."""
        fresh = self.fake_mode.shape_env.ignore_fresh_unbacked_symbols()
        with self.fake_mode, fresh, enable_python_dispatcher(), torch._C._AutoDispatchBelowADInplaceOrView(), self:
            yield

    def missing(self, operator: Any, reason: str) -> Missing:
        """The value of an operator that cannot be imported."""
        outer = self._open[0] if self._open else operator
        name, inner = (getattr(each, "overloadpacket", each) for each in (outer, operator))
        return Missing((f"{name}{self.place()}: {reason}" + (f" (in its part {inner})" if inner != name else ""),))

    def result(self, value: Any) -> Value:
        """The present value of a tensor or a number that is returned."""
        if isinstance(value, torch.Tensor):
            return (
                Missing(("a result is complex: return view_as_real of it",))
                if value.is_complex()
                else self.memory.read(value)
            )
        if not isinstance(value, (int, float, *SYMBOLIC)):
            return (
                value
                if isinstance(value, Missing)
                else Missing((f"a result is a {type(value).__name__}, not a tensor",))
            )
        try:
            number = self.symbols.number(value)
        except UnsupportedError as error:
            return Missing((f"a result: {error}",))
        return as_node(number, dtypes.FLOAT64 if isinstance(number, float) else common_dtype([number]))

    def __torch_dispatch__(
        self, operator: Operator, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        convert, decompose = rules_for(operator)
        if operator in (aten.item.default, aten._local_scalar_dense.default):
            return self._item(args[0])
        if operator.overloadpacket in (aten._assert_scalar, aten._assert_async):
            return self._assert(*args)
        if not any("Tensor" in str(each.type) for each in operator._schema.returns) and not operator._schema.is_mutable:
            return self._query(operator, args, kwargs)
        if operator is markers.with_gradient and (missing := combined([self.memory.read(args[3])])):
            with self:  # inference can do without a gradient
                return markers.no_gradient(args[0], [args[1]], f"a backward cannot be imported: {missing.problems[0]}")
        if operator._schema.is_mutable and (functional := _functional(operator)):
            return self._in_place(operator, functional, args, kwargs)
        if operator.overloadpacket.__name__ not in fourier.CONVERTED and _is_complex(operator, args, kwargs):
            composite = operator.decompose if _is_composite(operator) else None
            return self._decompose(operator, [fourier.on_parts(operator), composite], args, kwargs)
        if convert and not any(each.is_out for each in operator._schema.arguments):
            return self._convert(operator, convert, args, kwargs)
        return self._decompose(operator, [decompose, _pytorchs_decomposition(operator)], args, kwargs)

    def _query(self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """An operator that gives no tensor: a size, a fact for PyTorch's own compiler, or something like `equal`."""
        if decompose := rules_for(operator)[1]:
            with self:
                return decompose(*args, **kwargs)
        if operator.namespace not in ("aten", "prim", "prims", "profiler") and not operator._schema.returns:
            self.checks.append(self.missing(operator, "it is called for its side effects"))
        return None if operator is aten._assert_tensor_metadata.default else operator(*args, **kwargs)

    def _item(self, tensor: torch.Tensor) -> Any:
        """A new symbol, which stands for the tensor's one element."""
        environment, value = self.fake_mode.shape_env, self.memory.read(tensor)
        if isinstance(value, Missing):
            self.checks.append(value)
            return aten._local_scalar_dense(tensor)
        real = dtypes.is_float(value.dtype)
        number = environment.create_unbacked_symfloat() if real else environment.create_unbacked_symint()
        element = cast(views.reshape(effects.stop_gradient(value), ()), dtypes.FLOAT64 if real else dtypes.INT64)
        self.symbols[number.node.expr] = element
        return number != 0 if value.dtype == dtypes.BOOL else number

    def _assert(self, condition: Any, message: str = "an assertion in the model failed") -> None:
        if condition is True:
            return
        holds = self.result(condition)
        if isinstance(holds, Node):
            self.checks.append(Check(cast(views.reshape(holds, ()), dtypes.BOOL), ErrorCode.INVALID_PARAMETER, message))
        elif isinstance(condition, torch.Tensor) or self.symbols.knows(condition):  # a missing size is told elsewhere
            self.checks.append(holds)
        if isinstance(condition, torch.SymBool):
            torch._check(condition)  # from which PyTorch works out sizes, as that of x[start : start + 2]

    def _in_place(
        self, operator: Operator, functional: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        targets = _written_arguments(operator, args, kwargs)
        outs = {each.name for each in operator._schema.arguments if each.is_out}
        options = {name: value for name, value in kwargs.items() if name not in outs}
        if outs and "dtype" in dict(_parameters(functional)) and options.get("dtype") is None:
            options["dtype"] = targets[0].dtype
        with self:
            results = tensors_in(functional(*args, **options))
        for target, result in zip(targets, results, strict=True):
            if torch.Tag.inplace_view in operator.tags or (outs and target.shape != result.shape):
                storage = self.memory.storage(target)
                if storage.owner is target:  # which is about to lose the strides that describe its storage
                    storage.owner = aten.alias(target)
                operator(*args, **kwargs)
                if target.dtype != result.dtype:
                    with self:
                        result = result.to(target.dtype)
                self.memory.share(target, result, lambda node: node)
            else:
                self.memory.write(target, self.memory.read(result))
        if len(operator._schema.returns) != 1:
            return tuple(targets) or None if operator._schema.returns else None
        return targets[0]

    def _decompose(
        self, operator: Operator, rules: Sequence[Rule | None], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        reason = "it is not supported"
        # A primitive of PyTorch's is computed by the very operator that was decomposed into it.
        for rule in filter(None, rules) if self._open.count(operator) < 2 else ():
            self._open.append(operator)
            try:
                with self:
                    if (result := rule(*args, **kwargs)) is not NotImplemented:
                        return result
            except (RuntimeError, AssertionError, TypeError, ValueError, IndexError) as error:
                reason = first_line(error) if isinstance(error, BasaltError) else f"{reason}: {first_line(error)}"
                break
            finally:
                self._open.pop()
        result = operator(*args, **kwargs)
        self._refuse(operator, args, kwargs, result, self.missing(operator, reason))
        return result

    def _refuse(
        self, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any, own: Missing | None
    ) -> None:
        given = tensors_in((args, kwargs))
        missing = combined([*(self.memory.storage(tensor).value for tensor in given), own])
        assert missing is not None
        for tensor in _written_arguments(operator, args, kwargs):
            self.memory.write(tensor, missing)
        for tensor in tensors_in(result):
            if not any(tensor is argument for argument in given):
                if args and shares_storage(tensor, args[0]):  # a write through it would be lost
                    self.memory.storage(args[0]).value = missing
                self.memory.allocate(tensor, missing)

    def _argument(self, value: Any, kind: str) -> Any:
        if isinstance(value, torch.Tensor):
            return self.memory.read(value)
        if isinstance(value, list | tuple):
            return [self._argument(item, kind) for item in value]
        number = self.symbols.number(value)
        if isinstance(value, SYMBOLIC) and isinstance(number, Node) and not _TAKES_NODES.search(kind):
            if self._retraces and value.node.has_hint():
                return guard_scalar(value)
            if isinstance(value, torch.SymInt) and _TAKES_LENGTHS.search(kind):
                return self.symbols.size(value)
            raise UnsupportedError("a size or a setting depends on data, or on a named dimension")
        return number

    def _convert(self, operator: Operator, convert: Rule, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        with self.fake_mode.shape_env.suppress_guards():  # `_conformed` checks what PyTorch assumed of the sizes
            result = operator(*args, **kwargs)
        if args and result is args[0]:
            if operator is not aten.detach.default:
                return result
            result = aten.alias(result)
        if any(isinstance(self.memory.storage(tensor).value, Missing) for tensor in tensors_in((args, kwargs))):
            self._refuse(operator, args, kwargs, result, None)
            return result
        call = Call(operator, args, tensors_in(result), self.symbols, self.memory, self.new_key)
        kinds = {each.name: f"{each.type} {each.name}" for each in operator._schema.arguments}
        try:
            operands = [self._argument(value, kind) for value, kind in zip(args, kinds.values(), strict=False)]
            options = {key: self._argument(value, kinds[key]) for key, value in kwargs.items() if key not in _SETTLED}
            self._keep(call, lambda *operands: convert(call, *operands, **options), operands)
        except (BasaltError, TypeError) as error:
            reason = str(error) if isinstance(error, BasaltError) else f"this form of it is not supported: {error}"
            reason = reason.replace("fix it with dims=", "leave it out of dynamic_shapes")  # the option is ONNX's
            self._refuse(operator, args, kwargs, result, self.missing(operator, reason))
        return result

    def _keep(self, call: Call, build: Callable[..., Any], operands: Sequence[Any]) -> None:
        """Note each result's value. A view's is built again from its source, whenever that has been written."""
        tracked = torch.is_grad_enabled()

        def values(*operands: Any) -> list[Value]:
            if all(not self.symbols.unknown_axes(x) and 0 in self.symbols.shape(x) for x in call.results):
                return [views.full(shape, 0, dtype) for shape, dtype in map(self.symbols.node_type, call.results)]
            built = build(*operands)
            pairs = zip(built if isinstance(built, list | tuple) else [built], call.results, strict=True)
            return [self._conformed(call, node, tensor, tracked) for node, tensor in pairs]

        source = call.arguments[0] if call.arguments else None
        if not call.results or not shares_storage(call.results[0], source):
            for tensor, value in zip(call.results, values(*operands), strict=True):
                self.memory.allocate(tensor, value)
            return
        assert source is not None
        of_storage = call.name == "as_strided"
        views_of = functools.cache(lambda node: values(node, *operands[1:]))
        views_of(self.memory.storage(source).value if of_storage else operands[0])  # so that a refusal comes now
        for index, tensor in enumerate(call.results):
            view: Any = functools.partial(lambda index, node: views_of(node)[index], index)
            self.memory.share(tensor, source, view, of_storage=of_storage)

    def _conformed(self, call: Call, node: Node | None, like: torch.Tensor, tracked: bool) -> Value:
        """A converter's result, under the shape and dtype of PyTorch's."""
        if node is None:
            return self.missing(call.operator, "one of its results is not supported")
        self.symbols.learn(like, node)
        shape, dtype = self.symbols.node_type(like)
        if node.count == 1 and node.rank != len(shape):
            node = views.reshape(node, shape)
        node = views.assume_shape(node, shape, f"{call.name}, at the sizes for which PyTorch traced it")
        # `Memory` finds out where a view lies by taking it of positions, whose dtype must stay.
        if not (call.arguments and shares_storage(like, call.arguments[0])):
            node = cast(node, dtype)
        return node if tracked or not dtypes.is_float(node.dtype) else effects.stop_gradient(node)
