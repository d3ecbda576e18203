"""Operators of Basalt's own, which carry through PyTorch's tracing what it would otherwise lose or take apart."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch import Tensor

RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")

_LIBRARY = torch.library.Library("basalt", "DEF")


def _define(schema: str, real: Callable[..., Any], fake: Callable[..., Any] | None = None) -> Any:
    name = schema.partition("(")[0]
    _LIBRARY.define(schema)
    _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"basalt::{name}", fake or real, lib=_LIBRARY)
    return getattr(torch.ops.basalt, name).default


def _recur(kind: str, x: Tensor, state: list[Tensor], *settings: Any) -> list[Tensor]:
    return list(getattr(torch, kind)(x, state if kind == "lstm" else state[0], *settings))


def _recurrent_shapes(kind: str, x: Tensor, state: list[Tensor], *settings: Any) -> list[Tensor]:
    width = state[0].shape[-1] * (2 if settings[-2] else 1)
    return [x.new_empty(*x.shape[:2], width), *(part.new_empty(part.shape) for part in state)]


def _first(value: Tensor, *rest: Any) -> Tensor:
    return value.clone()


# PyTorch finds the shapes of a recurrent layer by running each step, which fixes their number.
recurrent = _define(
    "recurrent(str kind, Tensor x, Tensor[] state, Tensor[] weights, bool biased, int layers, float dropout, "
    "bool train, bool bidirectional, bool batch_first) -> Tensor[]",
    _recur,
    _recurrent_shapes,
)
# These three are the primitives of `ops.custom_gradients`.
incoming = _define("incoming(Tensor value) -> Tensor", _first)
with_gradient = _define("with_gradient(Tensor value, Tensor x, Tensor seed, Tensor share) -> Tensor", _first)
no_gradient = _define("no_gradient(Tensor value, Tensor[] sources, str reason) -> Tensor", _first)


def whole_recurrent(kind: str, x: Tensor, state: Any, *settings: Any) -> tuple[Tensor, ...]:
    """`torch.lstm` or one of its kin, as one operator."""
    return tuple(recurrent(kind, x, list(state) if kind == "lstm" else [state], *settings))


def is_float(value: Any) -> bool:
    """Whether a value is a tensor that can have a gradient."""
    return isinstance(value, Tensor) and value.is_floating_point()


def with_backward(
    outputs: Sequence[Any], inputs: Sequence[Any], backward: Callable[..., Any], excluded: Container[int]
) -> list[Any]:
    """Outputs whose gradients go to the inputs as `backward` says, but for those at the excluded positions."""
    results = [output.detach() if isinstance(output, Tensor) else output for output in outputs]
    live = [index for index, output in enumerate(outputs) if is_float(output) and index not in excluded]
    for index in live if torch.is_grad_enabled() else ():
        seed = incoming(results[index])
        given = [torch.zeros_like(output) if isinstance(output, Tensor) else None for output in outputs]
        shares = backward(*given[:index], seed, *given[index + 1 :])
        for x, share in zip(inputs, shares if isinstance(shares, tuple | list) else [shares], strict=False):
            if is_float(x) and share is not None:
                results[index] = with_gradient(results[index], x, seed, share.to(x.dtype))
    return results
