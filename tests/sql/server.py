"""A PostgreSQL server for the tests and the benchmark."""

import contextlib
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path


def programs():
    """The folder of the server's programs, if they are installed. Debian keeps them off the PATH."""
    found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    return found and Path(found).parent


@contextlib.contextmanager
def throwaway_cluster(programs):
    """For a `with` block: the URL of a new cluster, run by the programs in this folder."""
    user, password = "postgres" if os.geteuid() == 0 else None, secrets.token_hex()  # it refuses to run as root
    with tempfile.TemporaryDirectory(prefix="basalt-postgres-") as folder:

        def run(program, *arguments):
            command = [Path(programs, program), "-D", "data", *arguments]
            done = subprocess.run(command, cwd=folder, user=user, capture_output=True, text=True, timeout=120)
            log = Path(folder, "log")
            assert done.returncode == 0, done.stderr + (log.read_text() if log.exists() else "")

        Path(folder, "password").write_text(password)
        if user:
            shutil.chown(folder, user)
            shutil.chown(Path(folder, "password"), user)
        run("initdb", "-U", "basalt", "-A", "scram-sha-256", "--pwfile=password", "-E", "UTF8", "--no-locale", "-N")
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        run("pg_ctl", "-w", "-l", "log", "-o", f"-h 127.0.0.1 -p {port} -k '' -c fsync=off", "start")
        try:
            yield f"postgresql://basalt:{password}@127.0.0.1:{port}/postgres"
        finally:
            run("pg_ctl", "-w", "-m", "immediate", "stop")


def server():
    """For a `with` block: the URL in BASALT_TEST_POSTGRES, or else that of a cluster which lasts for the block."""
    url = os.environ.get("BASALT_TEST_POSTGRES")
    return contextlib.nullcontext(url) if url else throwaway_cluster(programs())
