"""Train a small Llama on the characters of a text, and sample from it."""

import argparse
import unicodedata
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import basalt_compile as bc
from basalt_compile import nn, optim

CONTEXT, WIDTH, HIDDEN, HEADS, KV_HEADS, BLOCKS = 64, 128, 352, 4, 2, 2
BATCH, ACCUMULATION = 8, 2  # a step takes the mean gradient of two batches


class Block(nn.Module):
    def __init__(self) -> None:
        self.attention_norm, self.mlp_norm = nn.RMSNorm(WIDTH, eps=1e-5), nn.RMSNorm(WIDTH, eps=1e-5)
        self.attention = nn.MultiheadAttention(
            WIDTH, HEADS, bias=False, num_kv_heads=KV_HEADS, rotary=nn.RotaryEmbedding()
        )
        self.gate, self.up = nn.Linear(WIDTH, HIDDEN, bias=False), nn.Linear(WIDTH, HIDDEN, bias=False)
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x: bc.Tensor) -> bc.Tensor:
        x = x + self.attention(self.attention_norm(x), causal=True)
        normed = self.mlp_norm(x)
        return x + self.down(self.gate(normed).silu() * self.up(normed))


class Llama(nn.Module):
    def __init__(self, letters: int) -> None:
        self.letters = nn.Embedding(letters, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(BLOCKS))
        self.norm, self.head = nn.RMSNorm(WIDTH, eps=1e-5), nn.Linear(WIDTH, letters, bias=False)
        self.head.weight = self.letters.weight
        for weight in self.parameters():
            if weight.ndim == 2:
                nn.init.normal_(weight, std=0.02)

    def forward(self, tokens: bc.Tensor) -> bc.Tensor:
        x = self.letters(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def prepare(model: Llama, steps: int) -> tuple[bc.Function, optim.LRScheduler, optim.AveragedModel]:
    """The compiled step, a schedule for so many changes of the weights, and the average that the step keeps."""
    groups = [
        {"params": [weight for weight in model.parameters() if weight.ndim == 2], "weight_decay": 0.1},
        {"params": [gain for gain in model.parameters() if gain.ndim == 1], "weight_decay": 0},
    ]
    optimizer = optim.AdamW(groups, lr=3e-3, betas=(0.9, 0.95), max_grad_norm=1, accumulation_steps=ACCUMULATION)
    average = optim.AveragedModel(model, multi_avg_fn=optim.get_ema_multi_avg_fn(0.9))
    warm = steps // 10
    phases = [optim.LinearLR(optimizer, 0.1, total_iters=warm), optim.CosineAnnealingLR(optimizer, t_max=steps - warm)]

    tokens, following = (bc.input(name, (BATCH, CONTEXT), "int64") for name in ("tokens", "following"))
    logits = model(tokens)
    outputs = {"loss": bc.cross_entropy(logits, following), "accuracy": (logits.argmax(-1) == following).mean()}
    step = bc.compile([tokens, following], outputs, optimizer=[optimizer, average])
    return step, optim.SequentialLR(optimizer, phases, [warm]), average


class Excerpts:
    """Batches of random excerpts, each with the letter that follows each of its letters; new ones in each epoch."""

    def __init__(self, tokens: np.ndarray, count: int) -> None:
        self.windows = np.lib.stride_tricks.sliding_window_view(tokens, CONTEXT + 1)
        self.count, self.rng = count, np.random.default_rng(0)

    def __iter__(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for _ in range(self.count):
            excerpts = self.windows[self.rng.integers(len(self.windows), size=BATCH)]
            yield excerpts[:, :-1], excerpts[:, 1:]

    # With these two methods, a resumed run sees the batches that it would have seen.
    def state_dict(self) -> Mapping[str, Any]:
        return self.rng.bit_generator.state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.rng.bit_generator.state = state


def read_text(path: Path | None) -> str:
    if path is None:
        return "".join(f"{a} times {b} is {a * b}.\n" for a in range(2, 13) for b in range(2, 13))
    try:
        text = unicodedata.normalize("NFC", path.read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeDecodeError) as error:
        raise SystemExit(f"{path} cannot be read as UTF-8 text: {error}") from error
    if len(text) <= CONTEXT:
        raise SystemExit(f"{path} has {len(text)} characters, but training needs more than {CONTEXT}")
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="a UTF-8 file; by default, the multiplication table")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--steps", type=int, default=50, help=f"in an epoch, each of {ACCUMULATION} batches")
    parser.add_argument("--checkpoint", type=Path, help="a file to keep the run in, and to go on from")
    parser.add_argument("--length", type=int, default=300, help="characters to sample")
    parser.add_argument("--temperature", type=float, default=0.7)
    options = parser.parse_args()

    letters, text = np.unique([ord(letter) for letter in read_text(options.text)], return_inverse=True)
    model, rng = Llama(len(letters)), np.random.default_rng(1)
    step, scheduler, average = prepare(model, options.epochs * options.steps)
    bc.fit(
        step,
        Excerpts(text, options.steps * ACCUMULATION),
        epochs=options.epochs,
        scheduler=scheduler,
        scheduler_interval="batch",
        checkpoint=options.checkpoint,
        resume=options.checkpoint is not None,
        progress=True,
    )

    # The prompt's length is a named dimension, so one compilation serves it as it grows.
    prompt = bc.input("prompt", (1, "length"), "int64")
    next_logits = bc.compile([prompt], average(prompt)[0, -1])
    sample = list(text[:1])
    for _ in range(options.length):
        logits = next_logits([sample[-CONTEXT:]])
        sample.append(np.argmax(logits + options.temperature * rng.gumbel(size=len(letters))))  # a draw from softmax
    print("\n" + "".join(map(chr, letters[sample])))


if __name__ == "__main__":
    main()
