"""A throwaway PostgreSQL server, for the tests and the benchmarks.

`python -m ops.postgres_server VARIABLE COMMAND...` runs a command with the server's URL in that environment variable.
That server is for tests, and never waits for the disk. Benchmarks use `running()`, whose server does.
"""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

AS_OWNER: dict[str, Any] = {"user": "nobody", "cwd": "/"} if os.geteuid() == 0 else {}
"""PostgreSQL refuses to run as root."""


def program(name: str) -> str:
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), key=lambda path: float(path.parent.name), reverse=True)
    server = shutil.which("postgres", path=os.pathsep.join([os.environ["PATH"], *map(str, debian)]))
    if not server:
        raise RuntimeError("PostgreSQL's server is not on PATH. ./ops/test finds or installs it.")
    return str(Path(server).resolve().with_name(name))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


class PostgresServer:
    """It listens on loopback alone, trusts whoever connects, and keeps its port when it is started again."""

    def __init__(self, folder: Path, syncs: bool = True) -> None:
        self.port, self.folder, self._syncs = free_port(), folder, syncs
        self._process: subprocess.Popen[bytes] | None = None
        if AS_OWNER:
            shutil.chown(folder, AS_OWNER["user"])
        initdb = [
            program("initdb"),
            "--no-sync",
            "--auth=trust",
            "--username=postgres",
            "--encoding=UTF8",
            "--locale=C",
        ]
        if not (folder / "data").exists():
            subprocess.run([*initdb, folder / "data"], check=True, stdout=subprocess.DEVNULL, **AS_OWNER)

    @property
    def url(self) -> str:
        return f"postgresql://postgres@127.0.0.1:{self.port}/postgres"

    def start(self) -> None:
        self.stop()
        settings = {
            "listen_addresses": "127.0.0.1",
            "port": self.port,
            "unix_socket_directories": "",
            "max_connections": 200,
            "fsync": "on" if self._syncs else "off",
            "autovacuum": "on" if self._syncs else "off",  # Tests make thousands of tables, and use each once.
        }
        command = [program("postgres"), "-D", self.folder / "data", *(f"--{k}={v}" for k, v in settings.items())]
        with (log := self.folder / "server.log").open("ab") as output:
            self._process = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True, **AS_OWNER)
        while self._process.poll() is None:
            if not subprocess.run([program("pg_isready"), "--quiet", "--dbname", self.url]).returncode:
                return
            time.sleep(0.02)
        raise RuntimeError(f"PostgreSQL did not start:\n{log.read_text()}")

    def stop(self) -> None:
        """At once, as in a crash."""
        if self._process:
            self._process.send_signal(signal.SIGQUIT)
            self._process.wait()


@contextmanager
def running(syncs: bool = True, kept: Path | None = None) -> Iterator[PostgresServer]:
    """Its files are removed afterwards, unless they are in the folder `kept`."""
    with TemporaryDirectory(prefix="annalis-postgres-") as folder:
        server = PostgresServer(kept or Path(folder), syncs)
        try:
            server.start()
            yield server
        finally:
            server.stop()


def main(variable: str, *command: str) -> int:
    with running(syncs=False) as server:
        # We outlive the command, to clean up.
        with subprocess.Popen(command, env=os.environ | {variable: server.url}) as child:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            signal.signal(signal.SIGTERM, lambda number, _: child.send_signal(number))
        return child.returncode if child.returncode >= 0 else 128 - child.returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
