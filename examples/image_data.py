"""Labelled images for the examples: scikit-learn's bundled digits, or a folder of IDX files such as Fashion-MNIST."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np

Labelled = tuple[np.ndarray, np.ndarray]


def read_idx(folder: Path, part: str, kind: str, rank: int) -> np.ndarray:
    """An IDX file of bytes holds 0, 0, 8 and its rank, then each size as a big-endian uint32, then the values."""
    names = [f"{part}-{kind}{mark}idx{rank}-ubyte{ending}" for mark in "-." for ending in ("", ".gz")]
    path = next((folder / name for name in names if (folder / name).is_file()), None)
    if path is None:
        raise SystemExit(f"{folder} has neither {names[0]} nor {names[1]}")
    try:
        content = path.read_bytes()
        if content.startswith(b"\x1f\x8b"):  # browsers unpack downloads and keep the name, so the name cannot tell
            content = gzip.decompress(content)
        magic, *shape = struct.unpack_from(f">4s{rank}I", content)
    except (OSError, EOFError, zlib.error, struct.error) as error:
        raise SystemExit(f"{path} cannot be read: {error}") from error
    values = np.frombuffer(content, np.uint8, offset=4 + 4 * rank)
    if magic != bytes([0, 0, 8, rank]):
        raise SystemExit(f"{path} is not an IDX file of {kind}")
    if not values.size or values.size != math.prod(shape):
        raise SystemExit(f"{path} has {values.size} values, but its header promises {' by '.join(map(str, shape))}")
    return values.reshape(shape)


def read_part(folder: Path, part: str) -> Labelled:
    images, labels = read_idx(folder, part, "images", 3), read_idx(folder, part, "labels", 1)
    if len(images) != len(labels):
        raise SystemExit(f"{folder} has {len(images)} {part} images, but {len(labels)} labels for them")
    return images / np.float32(255), labels.astype(np.int64)


def load(folder: Path | None) -> tuple[Labelled, Labelled]:
    """The training set and the test set: float32 images of [count, height, width] from 0 to 1, and their classes."""
    if folder is not None:
        return read_part(folder, "train"), read_part(folder, "t10k")
    from sklearn.datasets import load_digits

    digits = load_digits()
    images, labels = digits.images.astype(np.float32) / 16, digits.target.astype(np.int64)
    held_out = np.arange(len(labels)) % 5 == 0
    return (images[~held_out], labels[~held_out]), (images[held_out], labels[held_out])
