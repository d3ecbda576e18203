"""Loading 768-wide REAL[] columns from PostgreSQL: `sql.batches` against `fetchall` followed by `np.array`.

It starts a throwaway server, unless BASALT_TEST_POSTGRES has the URL of one.
"""

import statistics
import time

import numpy as np
import psycopg

from basalt_compile import sql
from benchmarks import tables
from tests.sql.server import server

ROWS, WIDTH, ROUNDS = 4000, 768, 5
QUERY = "SELECT user_emb, item_emb, label FROM pairs"


def streamed(connection):
    batches = sql.batches(connection, QUERY, batch_size=256)
    return [np.concatenate(column) for column in zip(*batches, strict=True)]


def fetched(connection, binary):
    rows = connection.execute(QUERY, binary=binary).fetchall()
    return [np.array(column, np.float32) for column in zip(*rows, strict=True)]


def main():
    rng = np.random.default_rng(0)
    columns = [*rng.standard_normal((2, ROWS, WIDTH), np.float32), rng.integers(0, 2, ROWS).astype(np.float32)]
    loaders = {
        "`sql.batches`": streamed,
        "`fetchall`, `np.array`": lambda connection: fetched(connection, False),
        "the same, with `binary=True`": lambda connection: fetched(connection, True),
    }
    times = {name: [] for name in loaders}
    with server() as url, psycopg.connect(url) as connection:
        # With a temporary table, nothing is left on a server that is not ours.
        connection.execute("SET temp_buffers = '64MB'")
        connection.execute("CREATE TEMPORARY TABLE pairs (user_emb REAL[], item_emb REAL[], label REAL)")
        with connection.cursor().copy("COPY pairs FROM STDIN (FORMAT BINARY)") as copy:
            copy.set_types(["float4[]", "float4[]", "float4"])
            for row in zip(*columns, strict=True):
                copy.write_row([value.tolist() for value in row])
        for _ in range(ROUNDS):
            for name, load in loaders.items():
                start = time.perf_counter()
                loaded = load(connection)
                times[name].append(time.perf_counter() - start)
                assert all(map(np.array_equal, loaded, columns)), f"{name} gave other values"

    (own_name, own), *peers = ((name, statistics.median(samples)) for name, samples in times.items())
    tables.header(f"{ROWS} rows of two REAL[{WIDTH}]", "time", "rows/s", "Basalt's lead")
    tables.row(own_name, tables.duration(own), f"{ROWS / own:,.0f}", "")
    for name, seconds in peers:
        tables.row(name, tables.duration(seconds), f"{ROWS / seconds:,.0f}", tables.ratio(seconds, own))


if __name__ == "__main__":
    main()
