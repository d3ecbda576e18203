import contextlib
import os
import sqlite3
import uuid

import pytest

from tests.sql import server
from tests.support import needs_module, unavailable


@pytest.fixture(scope="session")
def postgres_server():
    needs_module("psycopg")
    if not (os.environ.get("BASALT_TEST_POSTGRES") or server.programs()):
        unavailable("needs PostgreSQL's initdb, or a URL in BASALT_TEST_POSTGRES")
    with server.server() as url:
        yield url


@pytest.fixture
def postgres_url(postgres_server):
    """A URL whose tables go in a schema of this test's own."""
    schema = f"test_{uuid.uuid4().hex}"
    with needs_module("psycopg").connect(postgres_server, autocommit=True) as connection:
        connection.execute(f"CREATE SCHEMA {schema}")
        yield f"{postgres_server}{'&' if '?' in postgres_server else '?'}options=-csearch_path%3D{schema}"
        connection.execute(f"DROP SCHEMA {schema} CASCADE")


@pytest.fixture
def postgres(postgres_url):
    with contextlib.closing(needs_module("psycopg").connect(postgres_url)) as connection:
        yield connection


@pytest.fixture
def pgvector(request):
    """A connection to a server with that extension. Debian 12 has none, so another build may be named."""
    programs = os.environ.get("BASALT_TEST_PGVECTOR")
    with (
        server.throwaway_cluster(programs) if programs else contextlib.nullcontext() as url,
        contextlib.closing(
            needs_module("psycopg").connect(url or request.getfixturevalue("postgres_url"))
        ) as connection,
    ):
        if not connection.execute("SELECT 1 FROM pg_available_extensions WHERE name = 'vector'").fetchone():
            unavailable("needs pgvector, or in BASALT_TEST_PGVECTOR the programs of a PostgreSQL that has it")
        connection.execute("CREATE EXTENSION IF NOT EXISTS vector")
        yield connection


@pytest.fixture
def sqlite():
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        yield connection


@pytest.fixture(params=["sqlite", "postgres"])
def place(request, tmp_path):
    """Where a registry goes, for each database in turn."""
    return request.getfixturevalue("postgres_url") if request.param == "postgres" else str(tmp_path / "mödels ?#.db")
