"""What generate.py and transcribe.py share: a cache that Basalt sees as state, a vocabulary, and a C build."""

import os
import shlex
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode


def static_cache(owner: torch.nn.Module, config: transformers.PreTrainedConfig, room: int, heads: int, width: int):
    """A cache of keys and values whose tensors are buffers of `owner`, so that `from_torch` makes them state."""
    cache = transformers.StaticCache(config=config, max_cache_len=room)
    cache.early_initialization(1, heads, width, torch.float32, torch.device("cpu"))
    for number, layer in enumerate(cache.layers):
        for name in ("keys", "values", "cumulative_length"):
            owner.register_buffer(f"{name}{number}", getattr(layer, name))
    return cache


def token_bytes(tokenizer: transformers.PreTrainedTokenizerBase, count: int) -> list[bytes]:
    """The UTF-8 of each token, which may be part of a character. Special tokens have none."""
    byte = {letter: number for number, letter in bytes_to_unicode().items()}
    pieces, special = [b""] * count, tokenizer.added_tokens_decoder
    for text, token in tokenizer.get_vocab().items():
        if token not in special and token < count:
            if not byte.keys() >= set(text):
                sys.exit(f"this example needs a byte-level tokenizer, which has no token such as {text!r}")
            pieces[token] = bytes(byte[letter] for letter in text)
    return pieces


def stream(tokens: Iterable[int], pieces: list[bytes]) -> None:
    """Print each token as soon as it is there."""
    for token in tokens:
        sys.stdout.buffer.write(pieces[token])
        sys.stdout.buffer.flush()
    print(flush=True)


def build(folder: Path, name: str, pieces: list[bytes]) -> None:
    """Beside an export called `model`, write the table that text_models.h reads, and compile the example `name`."""
    starts = np.cumsum([4 * (len(pieces) + 1), *map(len, pieces)]).astype("<u4")
    (folder / "vocabulary.bin").write_bytes(starts.tobytes() + b"".join(pieces))
    compiler, program = shlex.split(os.environ.get("CC") or "cc"), Path(__file__).resolve().with_name(f"{name}.c")
    flags = ["-O2", "-march=native", "-pthread", "-I."]
    flags += [] if (folder / "model_weights.bin").exists() else ["-DEMBEDDED_WEIGHTS"]
    subprocess.run([*compiler, *flags, program, "model.c", "-lm", "-o", name], cwd=folder, check=True)
