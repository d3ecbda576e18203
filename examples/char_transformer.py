"""Train a small causal transformer on the characters of a text, and sample from it."""

import argparse
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import basalt_compile as bc
from basalt_compile import nn, optim

CONTEXT, WIDTH, HEADS, BLOCKS, BATCH = 64, 128, 4, 2, 16


class Block(nn.Module):
    def __init__(self) -> None:
        self.attention_norm, self.attention = nn.LayerNorm(WIDTH), nn.MultiheadAttention(WIDTH, HEADS)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: bc.Tensor) -> bc.Tensor:
        x = x + self.attention(self.attention_norm(x), causal=True)
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self, letters: int) -> None:
        self.letters, self.positions = nn.Embedding(letters, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(BLOCKS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, letters))

    def forward(self, tokens: bc.Tensor) -> bc.Tensor:
        return self.head(self.blocks(self.letters(tokens) + self.positions(bc.arange(tokens.shape[1]))))


class Excerpts:
    """Batches of random excerpts, each with the letter that follows each of its letters; new ones in each epoch."""

    def __init__(self, tokens: np.ndarray, steps: int, rng: np.random.Generator) -> None:
        self.windows, self.steps, self.rng = np.lib.stride_tricks.sliding_window_view(tokens, CONTEXT + 1), steps, rng

    def __iter__(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for _ in range(self.steps):
            excerpts = self.windows[self.rng.integers(len(self.windows), size=BATCH)]
            yield excerpts[:, :-1], excerpts[:, 1:]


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
    parser.add_argument("--steps", type=int, default=50, help="batches in an epoch")
    parser.add_argument("--length", type=int, default=300, help="characters to sample")
    parser.add_argument("--temperature", type=float, default=0.7)
    options = parser.parse_args()

    letters, text = np.unique([ord(letter) for letter in read_text(options.text)], return_inverse=True)
    model, rng = Transformer(len(letters)), np.random.default_rng(0)
    tokens, following = (bc.input(name, (BATCH, CONTEXT), "int64") for name in ("tokens", "following"))
    optimizer = optim.AdamW(model.parameters(), lr=3e-3, max_grad_norm=1)
    step = bc.compile([tokens, following], bc.cross_entropy(model(tokens), following), optimizer=optimizer)
    scheduler = optim.CosineAnnealingLR(optimizer, t_max=options.epochs)
    bc.fit(step, Excerpts(text, options.steps, rng), epochs=options.epochs, scheduler=scheduler, progress=True)

    # The prompt's length is a named dimension, so one compilation serves it as it grows.
    prompt = bc.input("prompt", (1, "length"), "int64")
    next_logits = bc.compile([prompt], model(prompt)[0, -1])
    sample = list(text[:1])
    for _ in range(options.length):
        logits = next_logits([sample[-CONTEXT:]])
        sample.append(np.argmax(logits + options.temperature * rng.gumbel(size=len(letters))))  # a draw from softmax
    print("\n" + "".join(map(chr, letters[sample])))


if __name__ == "__main__":
    main()
