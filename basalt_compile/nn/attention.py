"""Multi-head attention."""

from __future__ import annotations

from typing import Any

from basalt_compile.errors import ParameterError, ShapeError
from basalt_compile.frontend import functions
from basalt_compile.frontend.leaves import constant
from basalt_compile.frontend.tensor import Tensor, lift
from basalt_compile.nn.dropout import Dropout
from basalt_compile.nn.linear import Linear, check_batch_first, positive
from basalt_compile.nn.module import Module
from basalt_compile.nn.state_dicts import Entry
from basalt_compile.ops import attention, random

_attention_weights = lift(attention.attention_weights)


class MultiheadAttention(Module):
    """Attention with several heads, on [batch, seq, features]. `dropout` acts on the attention weights."""

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = True,
    ) -> None:
        check_batch_first(batch_first, "MultiheadAttention")
        self.embed_dim = positive(embed_dim, "MultiheadAttention: embed_dim")
        self.num_heads = positive(num_heads, "MultiheadAttention: num_heads")
        if self.embed_dim % self.num_heads:
            raise ParameterError(f"MultiheadAttention: {num_heads} heads do not divide an embed_dim of {embed_dim}")
        kdim = embed_dim if kdim is None else positive(kdim, "MultiheadAttention: kdim")
        vdim = embed_dim if vdim is None else positive(vdim, "MultiheadAttention: vdim")
        self.dropout = Dropout(dropout) if random.check_probability(dropout) else None
        # Three products rather than one packed one: their gradients then need not be joined.
        self.q_proj = Linear(embed_dim, embed_dim, bias)
        self.k_proj = Linear(kdim, embed_dim, bias)
        self.v_proj = Linear(vdim, embed_dim, bias)
        self.out_proj = Linear(embed_dim, embed_dim, bias)

    def _heads(self, x: Tensor) -> Any:
        """[..., seq, embed_dim] as [..., heads, seq, head_dim]."""
        if x.ndim < 2:
            raise ShapeError(f"MultiheadAttention takes [batch, seq, features], but was given {x.ndim} axis")
        return x.reshape((*x.shape[:-1], self.num_heads, self.embed_dim // self.num_heads)).swapaxes(-2, -3)

    def forward(
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        *,
        mask: Any = None,
        causal: bool = False,
    ) -> Any:
        """What each query gathers. `key` is the query by default, and `value` the key.

        `mask` is [queries, keys], [batch, queries, keys] or [batch, heads, queries, keys], where any axis may be 1.
        True means attend, and floats are added to the scores. With `causal`, query i sees keys 0 to i.
        """
        key = query if key is None else key
        value = key if value is None else value
        q, k, v = (self._heads(x) for x in (self.q_proj(query), self.k_proj(key), self.v_proj(value)))
        if mask is not None:
            mask = mask if isinstance(mask, Tensor) else constant(mask)
            mask = functions.expand_dims(mask, -3) if 2 < mask.ndim < q.ndim else mask
        if self.dropout is None:
            gathered = functions.attention(q, k, v, mask=mask, causal=causal)
        else:
            gathered = self.dropout(_attention_weights(q, k, mask=mask, causal=causal)) @ v
        gathered = gathered.swapaxes(-2, -3)
        return self.out_proj(gathered.reshape((*gathered.shape[:-2], self.embed_dim)))

    def _torch_entries(self, entries: dict[str, Entry]) -> dict[str, Entry]:
        weights = {f"{role}_proj_weight": entries.pop(f"{role}_proj.weight") for role in "qkv"}
        if len({entry.shape for entry in weights.values()}) == 1:
            weights = {"in_proj_weight": Entry(tuple(entry.tensors[0] for entry in weights.values()), transposed=True)}
        if self.q_proj.bias is not None:
            weights["in_proj_bias"] = Entry(tuple(entries.pop(f"{role}_proj.bias").tensors[0] for role in "qkv"))
        return weights | entries
