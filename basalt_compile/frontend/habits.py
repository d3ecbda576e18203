"""What to write in the place of PyTorch's names that Basalt spells otherwise."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NoReturn

from basalt_compile.errors import ParameterError

_ON_THE_CPU = "leave it out, since everything runs on the CPU"
_KEYWORDS = {"dim": "axis", "dims": "axes", "keepdim": "keepdims", "kernel_size": "kernel", "pad": "pad_width"}
_KEYWORDS |= {"value": "constant_values", "input": "x", "weight": "gamma", "bias": "beta"}

OF_TENSORS = {
    **dict.fromkeys(("cpu", "cuda", "device"), _ON_THE_CPU),
    **dict.fromkeys(("contiguous", "clone"), "leave it out, since tensors never change and have no layout"),
    **dict.fromkeys(("to", "type", "type_as", "float", "double", "half", "long"), 'write x.astype("float32"), or such'),
    **dict.fromkeys(("data", "copy_", "fill_", "zero_", "normal_", "uniform_"), "use x.assign(array), or nn.init"),
    **dict.fromkeys(("requires_grad", "requires_grad_"), "use module.freeze(), or stop_gradient(x)"),
    **dict.fromkeys(("chunk", "split"), "write bc.split(x, sections, axis)"),
    **dict.fromkeys(("expand", "expand_as"), "write bc.broadcast_to(x, shape)"),
    "view": "write x.reshape(...)",
    "permute": "write x.transpose(...), with every axis",
    "t": "write x.T",
    "dim": "write x.ndim",
    "numel": "write x.size",
    "pow": "write x ** exponent",
    "rsqrt": "write 1 / x.sqrt()",
    "clamp": "write x.clip(low, high)",
    "repeat": "write bc.tile(x, counts)",
    "repeat_interleave": "write bc.repeat(x, count, axis)",
    "masked_fill": "write bc.where(mask, value, x)",
    "gather": "write bc.take_along_axis(x, indices, axis)",
    "topk": "write bc.top_k(x, k)",
}
OF_MODULES = {
    **dict.fromkeys(("cpu", "cuda", "to"), _ON_THE_CPU),
    "register_buffer": "write self.name = bc.state(array), or bc.constant(array) for one that never changes",
    "register_parameter": "write self.name = bc.parameter(array)",
    "add_module": "write setattr(self, name, module), or use nn.ModuleDict",
    "requires_grad_": "write module.freeze(), or freeze(False)",
    "zero_grad": "call it on the optimizer; a compiled step needs none",
    "training": "dropout and batch norm follow compile(training=...) and eval() by themselves",
}
OF_NN = {
    "functional": "its functions are in basalt_compile itself, as in bc.relu, bc.cross_entropy and bc.interpolate",
    "Parameter": "write bc.parameter(array)",
    "Buffer": "write bc.state(array)",
    "ParameterList": "use a list of bc.parameter(array)",
    "BCELoss": "leave out the last sigmoid, and use nn.BCEWithLogitsLoss",
    "HuberLoss": "write delta * bc.smooth_l1_loss(pred, target, delta)",
    **{f"InstanceNorm{rank}d": "write nn.GroupNorm(channels, channels, affine=False)" for rank in (1, 2, 3)},
    **{
        f"{kind}Pad{rank}d": "give the convolution padding= and padding_mode=, or write bc.pad"
        for kind in ("Zero", "Constant", "Reflection", "Replication", "Circular")
        for rank in (1, 2, 3)
    },
    "utils": "to clip gradients, give the optimizer max_grad_norm=",
}
OF_THE_PACKAGE = {
    "cat": "write bc.concatenate(tensors, axis)",
    "clamp": "write bc.clip(x, low, high)",
    "tensor": "write bc.constant(array)",
    "from_numpy": "write bc.constant(array)",
    "manual_seed": "write bc.seed(n)",
    "no_grad": "leave it out, since only a step computes gradients; stop_gradient(x) cuts a path",
    "mse_loss": "write bc.mse",
    "binary_cross_entropy_with_logits": "write bc.bce_with_logits",
    "scaled_dot_product_attention": "write bc.attention",
}


def missing(owner: str, name: str, advice: Mapping[str, str]) -> AttributeError:
    """The error for an attribute that is not there."""
    return AttributeError(f"{owner} has no attribute {name!r}" + (f": {advice[name]}" if name in advice else ""))


class _Absent:
    """An attribute that only says what to write. `__getattr__` would slow the reading of every other one."""

    def __init__(self, name: str, advice: Mapping[str, str]) -> None:
        self._name, self._advice = name, advice

    def __get__(self, instance: Any, kind: type) -> NoReturn:
        raise missing(kind.__name__, self._name, self._advice)


def advise(kind: type, advice: Mapping[str, str]) -> None:
    """Have these attributes of a class say what to write. An instance or a subclass may still set its own."""
    for name in advice:
        setattr(kind, name, _Absent(name, advice))


def check_keywords(function: str, given: Iterable[str], known: Collection[str]) -> None:
    """Refuse a keyword of PyTorch's that has another name here."""
    for name in given:
        if name not in known and _KEYWORDS.get(name) in known:
            raise ParameterError(f"{function} has no argument {name}: write {_KEYWORDS[name]}=")
