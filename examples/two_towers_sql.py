"""From a table of embeddings to a registered, exported model: on SQLite, or on PostgreSQL if given its URL.

The table `pairs` is made and filled with synthetic rows unless it exists, so it may hold data of your own.
"""

import argparse
import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from two_towers import FEATURES, ITEMS, USERS, population, two_towers

import basalt_compile as bc
from basalt_compile import optim, sql

NAME = "two_towers"
COLUMNS = "SELECT user_emb, item_emb, label FROM pairs"


def synthetic_pairs(count: int) -> Iterator[tuple[int, np.ndarray, np.ndarray, int]]:
    rng = np.random.default_rng(0)
    (user_tastes, users), (item_tastes, items) = population(rng, USERS), population(rng, ITEMS)
    for pair_id, pair in enumerate(rng.choice(USERS * ITEMS, count, replace=False)):
        who, what = divmod(pair, ITEMS)
        yield pair_id, users[who], items[what], int(user_tastes[who] @ item_tastes[what] > 2)


def fill_sqlite(connection: sqlite3.Connection, count: int) -> None:
    connection.execute(
        "CREATE TABLE IF NOT EXISTS pairs (pair_id INTEGER PRIMARY KEY, user_emb BLOB, item_emb BLOB, label INTEGER)"
    )
    if not connection.execute("SELECT 1 FROM pairs LIMIT 1").fetchone():
        rows = ((key, user.tobytes(), item.tobytes(), label) for key, user, item, label in synthetic_pairs(count))
        connection.executemany("INSERT INTO pairs VALUES (?, ?, ?, ?)", rows)


def fill_postgres(connection: Any, count: int) -> None:
    connection.execute(
        "CREATE TABLE IF NOT EXISTS pairs "
        "(pair_id BIGINT PRIMARY KEY, user_emb REAL[768], item_emb REAL[768], label SMALLINT)"
    )
    if not connection.execute("SELECT 1 FROM pairs LIMIT 1").fetchone():
        with connection.cursor().copy("COPY pairs FROM STDIN (FORMAT BINARY)") as copy:
            copy.set_types(["int8", "float4[]", "float4[]", "int2"])
            for key, user, item, label in synthetic_pairs(count):
                copy.write_row((key, user.tolist(), item.tolist(), label))


def area_under_curve(scores: np.ndarray, labels: np.ndarray) -> float:
    """The chance that a liked pair outscores one that is not; a tie counts half."""
    liked, others = scores[labels == 1], np.sort(scores[labels == 0])
    beaten = np.searchsorted(others, liked, "left") + np.searchsorted(others, liked, "right")
    return float(beaten.mean() / 2 / len(others))


def train(connection: Any, epochs: int) -> tuple[bc.Function, dict[str, float]]:
    model = two_towers()
    user, item = bc.input("user", ("batch", FEATURES)), bc.input("item", ("batch", FEATURES))
    label, score = bc.input("label", ("batch",)), model(user, item)
    optimizer = optim.AdamW(model.parameters(), lr=1e-3)
    step = bc.compile([user, item, label], bc.bce_with_logits(score, label), optimizer=optimizer)
    predict = bc.compile([user, item], score)

    training = sql.batches(connection, f"{COLUMNS} WHERE pair_id % 10 <> 0", batch_size=256)
    held_out = sql.batches(connection, f"{COLUMNS} WHERE pair_id % 10 = 0", batch_size=256)

    def validate() -> dict[str, float]:
        scored = [(predict(users, items), labels) for users, items, labels in held_out]
        return {"auc": area_under_curve(*map(np.concatenate, zip(*scored, strict=True)))}

    history = bc.fit(step, training, epochs=epochs, validate=validate, progress=True)
    return predict, {"loss": history["loss"][-1], "auc": history["val_auc"][-1]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", nargs="?", help="postgresql://user@host/database")
    parser.add_argument("--folder", type=Path, default=Path("build"), help="for the SQLite file and the export")
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--epochs", type=int, default=5)
    options = parser.parse_args()

    options.folder.mkdir(parents=True, exist_ok=True)
    if place := options.url:
        import psycopg

        connect, fill = psycopg.connect, fill_postgres
    else:
        place, connect, fill = options.folder / "two_towers.db", sqlite3.connect, fill_sqlite
    with contextlib.closing(connect(place)) as connection:
        fill(connection, options.rows)
        connection.commit()
        rows, last = connection.execute("SELECT count(*), max(pair_id) FROM pairs").fetchone()
        predict, metrics = train(connection, options.epochs)

    registry = sql.Registry(place, create=True)
    version = len(registry.list(NAME)) + 1
    registry.register(NAME, version, predict, metrics=metrics, data_version=f"{rows} pairs, up to {last}")
    print(f"registered {NAME} version {version}, with a held-out AUC of {metrics['auc']:.3f}")

    exported = registry.load(NAME).export(options.folder / NAME, name=NAME, max_dims={"batch": 256})
    print(f"exported it from the registry to {exported}")


if __name__ == "__main__":
    main()
