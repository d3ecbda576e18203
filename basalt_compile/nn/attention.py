"""Multi-head attention."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

from basalt_compile.errors import ParameterError, ShapeError
from basalt_compile.frontend import functions
from basalt_compile.frontend.leaves import constant, random_key
from basalt_compile.frontend.tensor import Tensor, lift
from basalt_compile.nn.arguments import is_batch_first, positive
from basalt_compile.nn.dropout import Dropout
from basalt_compile.nn.linear import Linear
from basalt_compile.nn.module import Module
from basalt_compile.nn.state_dicts import Entry
from basalt_compile.ops import attention, random, rotary

_attention, _attention_weights = lift(attention.attention), lift(attention.attention_weights)


class _Alone(Tensor):
    """The result of a call that PyTorch would answer with a pair. Its first rows must not pass for that pair."""

    __slots__ = ()

    def __iter__(self) -> Iterator[Tensor]:
        raise ParameterError(
            "MultiheadAttention returned one tensor: for PyTorch's (output, weights), pass need_weights=True or False"
        )

    def __getitem__(self, key: Any) -> Tensor:
        if isinstance(key, int):
            iter(self)
        return super().__getitem__(key)


def _as_tensor(mask: Any) -> Tensor:
    return mask if isinstance(mask, Tensor) else constant(mask)


def _allowing(mask: Tensor) -> Any:
    """One of PyTorch's masks, in which True hides a key, as one in which True attends."""
    return ~mask if mask.dtype.kind == "b" else mask


def _both(first: Tensor, second: Tensor) -> Any:
    if first.dtype.kind == second.dtype.kind == "b":
        return first & second
    if any(x.dtype.kind in "iu" for x in (first, second)):
        raise ParameterError(f"MultiheadAttention: a mask is bool or floats, not {first.dtype} and {second.dtype}")
    first, second = (functions.where(x, 0.0, -math.inf) if x.dtype.kind == "b" else x for x in (first, second))
    return first + second


class RotaryEmbedding(Module):
    """`rotary_embedding`, as a layer. `dim` is the number of each head's features that turn: by default, all."""

    def __init__(self, dim: int | None = None, base: float = 10000.0, interleaved: bool = False) -> None:
        rotary.check_options(dim, base)
        self.dim, self.base, self.interleaved = dim, base, bool(interleaved)

    def forward(self, x: Tensor, positions: Any = None) -> Any:
        """Turn [..., heads, seq, head_dim] by positions of [seq] or [batch, seq], which count from 0 by default."""
        return functions.rotary_embedding(x, positions, dim=self.dim, base=self.base, interleaved=self.interleaved)


class MultiheadAttention(Module):
    """Attention with several heads. `dropout` acts on the attention weights.

    With `num_kv_heads`, groups of adjacent heads share their keys and values. `rotary` is applied to queries and keys.
    """

    rotary: Callable[[Tensor], Tensor] | None = None

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool | None = None,
        num_kv_heads: int | None = None,
        rotary: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.batch_first = None if batch_first is None else bool(batch_first)
        self.embed_dim = positive(embed_dim, "MultiheadAttention: embed_dim")
        self.num_heads = positive(num_heads, "MultiheadAttention: num_heads")
        if self.embed_dim % self.num_heads:
            raise ParameterError(f"MultiheadAttention: {num_heads} heads do not divide an embed_dim of {embed_dim}")
        shared = self.num_heads if num_kv_heads is None else positive(num_kv_heads, "MultiheadAttention: num_kv_heads")
        if self.num_heads % shared:
            raise ParameterError(f"MultiheadAttention: num_kv_heads must divide the {num_heads} heads, not be {shared}")
        if rotary is not None and (not callable(rotary) or isinstance(rotary, type)):
            raise ParameterError(f"MultiheadAttention: rotary is a layer, such as nn.RotaryEmbedding(), not {rotary!r}")
        self.num_kv_heads, self.rotary = num_kv_heads, rotary
        width = self.embed_dim // self.num_heads * shared
        kdim = embed_dim if kdim is None else positive(kdim, "MultiheadAttention: kdim")
        vdim = embed_dim if vdim is None else positive(vdim, "MultiheadAttention: vdim")
        self.dropout = Dropout(dropout) if random.check_probability(dropout) else None
        # Three products rather than one packed one: their gradients then need not be joined.
        self.q_proj = Linear(embed_dim, embed_dim, bias)
        self.k_proj = Linear(kdim, width, bias)
        self.v_proj = Linear(vdim, width, bias)
        self.out_proj = Linear(embed_dim, embed_dim, bias)

    def _heads(self, x: Tensor) -> Any:
        """[..., seq, embed_dim] as [..., heads, seq, head_dim]."""
        if x.ndim < 2:
            raise ShapeError(f"MultiheadAttention takes [batch, seq, features], but was given {x.ndim} axis")
        depth = self.embed_dim // self.num_heads
        return x.reshape((*x.shape[:-1], x.shape[-1] // depth, depth)).swapaxes(-2, -3)

    def _mask(self, q: Tensor, mask: Any, attn_mask: Any, key_padding_mask: Any) -> Tensor | None:
        """All the masks as one, which broadcasts to [..., heads, queries, keys]."""
        masks = []
        if mask is not None:
            mask = _as_tensor(mask)
            masks.append(functions.expand_dims(mask, -3) if 2 < mask.ndim < q.ndim else mask)
        if attn_mask is not None:
            mask = _allowing(_as_tensor(attn_mask))
            masks.append(mask.reshape((*q.shape[:-2], *mask.shape[1:])) if mask.ndim == 3 else mask)
        if key_padding_mask is not None:
            masks.append(_allowing(_as_tensor(key_padding_mask))[..., None, None, :])
        return functools.reduce(_both, masks) if masks else None

    def forward(
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        *,
        mask: Any = None,
        causal: bool = False,
        attn_mask: Any = None,
        key_padding_mask: Any = None,
        is_causal: bool = False,
        need_weights: bool | None = None,
        average_attn_weights: bool = True,
    ) -> Any:
        """What each query gathers. `key` is the query by default, and `value` the key.

        `mask` is [queries, keys], [batch, queries, keys] or [batch, heads, queries, keys], where any axis may be 1.
        True means attend, and floats are added to the scores. With `causal`, query i sees keys 0 to i.
        The other arguments are PyTorch's. With `need_weights` either way, the result is its pair (output, weights).
        """
        # Only a call with all three tensors, and neither `mask` nor `causal`, can have been written for PyTorch.
        like_torch = key is not None and value is not None and mask is None and not causal
        key = query if key is None else key
        value = key if value is None else value
        q, k, v = self.q_proj(query), self.k_proj(key), self.v_proj(value)
        chosen = True if self.batch_first is None and not like_torch else self.batch_first
        seq_first = q.ndim == 3 and not is_batch_first(chosen, query, "MultiheadAttention")
        q, k, v = (self._heads(x.swapaxes(0, 1) if seq_first else x) for x in (q, k, v))
        if self.rotary is not None:
            q, k = self.rotary(q), self.rotary(k)
        if k.shape[-3] != self.num_heads and (need_weights or q.ndim == 3):  # where heads cannot be grouped in place
            k, v = (functions.repeat(x, self.num_heads // x.shape[-3], -3) for x in (k, v))
        options: dict[str, Any] = {
            "mask": self._mask(q, mask, attn_mask, key_padding_mask),
            "causal": causal or is_causal,
        }
        weights = None
        if need_weights:
            weights = _attention_weights(q, k, **options)
            weights = self.dropout(weights) if self.dropout else weights
        elif self.dropout:
            options |= {"dropout": self.dropout.p, "key": random_key(q._context), "switch": self.dropout._switch}
        gathered = _attention(q, k, v, **options) if weights is None else weights @ v
        gathered = gathered.swapaxes(-2, -3)
        y = self.out_proj(gathered.reshape((*gathered.shape[:-2], self.embed_dim)))
        y = y.swapaxes(0, 1) if seq_first else y
        if need_weights is None:
            return _Alone(y._built, y._context, y._value) if like_torch else y
        if weights is None:
            return y, None
        return y, weights.mean(-3) if average_attn_weights else weights

    def _torch_entries(self, entries: dict[str, Entry]) -> dict[str, Entry]:
        # They cannot be packed if one is computed, or if heads are grouped.
        if not all(f"{role}_proj.weight" in entries for role in "qkv") or self.k_proj.out_features != self.embed_dim:
            return entries
        weights = {f"{role}_proj_weight": entries.pop(f"{role}_proj.weight") for role in "qkv"}
        if len({entry.shape for entry in weights.values()}) == 1 and all(each.transposed for each in weights.values()):
            weights = {"in_proj_weight": Entry(tuple(entry.tensors[0] for entry in weights.values()), transposed=True)}
        if all(f"{role}_proj.bias" in entries for role in "qkv"):
            weights["in_proj_bias"] = Entry(tuple(entries.pop(f"{role}_proj.bias").tensors[0] for role in "qkv"))
        return weights | entries
