"""PyTorch's transformer layers. In their masks, True hides a key, and floats are added to the scores."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from basalt_compile.errors import ParameterError
from basalt_compile.frontend import functions
from basalt_compile.frontend.tensor import Tensor
from basalt_compile.nn import init
from basalt_compile.nn.arguments import positive
from basalt_compile.nn.attention import MultiheadAttention
from basalt_compile.nn.containers import ModuleList
from basalt_compile.nn.dropout import Dropout
from basalt_compile.nn.linear import Linear
from basalt_compile.nn.module import Module
from basalt_compile.nn.normalization import LayerNorm

_ACTIVATIONS = {"relu": functions.relu, "gelu": functions.gelu}


def _attend(layer: MultiheadAttention, x: Tensor, source: Tensor, mask: Any, padding: Any, causal: bool | None) -> Any:
    return layer(
        x, source, source, attn_mask=mask, key_padding_mask=padding, is_causal=bool(causal), need_weights=False
    )[0]


class _Layer(Module):
    _attentions: tuple[str, ...]

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Tensor], Tensor] = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool | None = None,
        norm_first: bool = False,
        bias: bool = True,
    ) -> None:
        if isinstance(activation, type) or not (callable(activation) or activation in _ACTIVATIONS):
            raise ParameterError(
                f"{type(self).__name__}: activation is 'relu', 'gelu' or a function, not {activation!r}"
            )
        for name in self._attentions:
            setattr(self, name, MultiheadAttention(d_model, nhead, dropout, bias, batch_first=batch_first))
        self.linear1, self.dropout = Linear(d_model, dim_feedforward, bias), Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, bias)
        for number in range(1, len(self._attentions) + 2):
            setattr(self, f"norm{number}", LayerNorm(d_model, layer_norm_eps, bias=bias))
            setattr(self, f"dropout{number}", Dropout(dropout))
        self.activation, self.norm_first = activation, bool(norm_first)

    def _feed_forward(self, x: Tensor) -> Any:
        activation = _ACTIVATIONS[self.activation] if isinstance(self.activation, str) else self.activation
        return self.linear2(self.dropout(activation(self.linear1(x))))

    def _with_residuals(self, x: Tensor, *attentions: Callable[[Tensor], Tensor]) -> Tensor:
        for number, block in enumerate([*attentions, self._feed_forward], 1):
            norm, dropout = getattr(self, f"norm{number}"), getattr(self, f"dropout{number}")
            x = x + dropout(block(norm(x))) if self.norm_first else norm(x + dropout(block(x)))
        return x


class TransformerEncoderLayer(_Layer):
    """Self-attention and a feed-forward network, each with a residual connection and a norm."""

    _attentions = ("self_attn",)
    self_attn: MultiheadAttention

    def forward(
        self, src: Tensor, src_mask: Any = None, src_key_padding_mask: Any = None, is_causal: bool | None = False
    ) -> Tensor:
        """Apply the layer. `is_causal` needs no mask beside it."""
        return self._with_residuals(
            src, lambda x: _attend(self.self_attn, x, x, src_mask, src_key_padding_mask, is_causal)
        )


class TransformerDecoderLayer(_Layer):
    """Self-attention, attention to an encoder's `memory`, and a feed-forward network."""

    _attentions = ("self_attn", "multihead_attn")
    self_attn: MultiheadAttention
    multihead_attn: MultiheadAttention

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Any = None,
        memory_mask: Any = None,
        tgt_key_padding_mask: Any = None,
        memory_key_padding_mask: Any = None,
        tgt_is_causal: bool | None = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        """Apply the layer."""
        return self._with_residuals(
            tgt,
            lambda x: _attend(self.self_attn, x, x, tgt_mask, tgt_key_padding_mask, tgt_is_causal),
            lambda x: _attend(self.multihead_attn, x, memory, memory_mask, memory_key_padding_mask, memory_is_causal),
        )


class _Stack(Module):
    def __init__(self, layer: Module, num_layers: int, norm: Module | None) -> None:
        self.num_layers = positive(num_layers, f"{type(self).__name__}: num_layers")
        self.layers, self.norm = ModuleList(copy.deepcopy(layer) for _ in range(self.num_layers)), norm

    def _through(self, x: Tensor, *arguments: Any) -> Any:
        for layer in self.layers:
            x = layer(x, *arguments)
        return x if self.norm is None else self.norm(x)


class TransformerEncoder(_Stack):
    """Copies of a layer, which all start with its weights, and then a norm. The last two arguments have no effect."""

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        super().__init__(encoder_layer, num_layers, norm)

    def forward(
        self, src: Tensor, mask: Any = None, src_key_padding_mask: Any = None, is_causal: bool | None = None
    ) -> Any:
        """Apply each layer in turn."""
        return self._through(src, mask, src_key_padding_mask, is_causal)


class TransformerDecoder(_Stack):
    """Copies of a layer, which all start with its weights, and then a norm."""

    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        super().__init__(decoder_layer, num_layers, norm)

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Any = None,
        memory_mask: Any = None,
        tgt_key_padding_mask: Any = None,
        memory_key_padding_mask: Any = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Any:
        """Apply each layer in turn."""
        masks = tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask
        return self._through(tgt, memory, *masks, tgt_is_causal, memory_is_causal)


class Transformer(Module):
    """An encoder and a decoder, each of which ends in a norm."""

    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Tensor], Tensor] = "relu",
        custom_encoder: Module | None = None,
        custom_decoder: Module | None = None,
        layer_norm_eps: float = 1e-5,
        batch_first: bool | None = None,
        norm_first: bool = False,
        bias: bool = True,
    ) -> None:
        def stack(kind: Any, layer: Any, count: int) -> Module:
            first = layer(
                d_model, nhead, dim_feedforward, dropout, activation, layer_norm_eps, batch_first, norm_first, bias
            )
            return kind(first, count, LayerNorm(d_model, layer_norm_eps, bias=bias))

        self.d_model, self.nhead = d_model, nhead
        self.encoder = custom_encoder or stack(TransformerEncoder, TransformerEncoderLayer, num_encoder_layers)
        self.decoder = custom_decoder or stack(TransformerDecoder, TransformerDecoderLayer, num_decoder_layers)
        for weight in self.parameters():
            if weight.ndim > 1:
                init.xavier_uniform_(weight)

    def forward(
        self,
        src: Tensor,
        tgt: Tensor,
        src_mask: Any = None,
        tgt_mask: Any = None,
        memory_mask: Any = None,
        src_key_padding_mask: Any = None,
        tgt_key_padding_mask: Any = None,
        memory_key_padding_mask: Any = None,
        src_is_causal: bool | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Any:
        """Encode `src`, and decode `tgt` against it."""
        memory = self.encoder(src, src_mask, src_key_padding_mask, src_is_causal)
        masks = tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask
        return self.decoder(tgt, memory, *masks, tgt_is_causal, memory_is_causal)

    @staticmethod
    def generate_square_subsequent_mask(sz: Any) -> Any:
        """A causal mask of floats, for a length that may be named. `is_causal=True` in its place is faster."""
        return functions.triu(functions.full((sz, sz), float("-inf")), 1)
