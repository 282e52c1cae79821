"""Writing a file that holds private text."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import mkstemp
from typing import IO

from annalis.kernel.errors import AgentError, ErrorCode


@contextmanager
def private_file(path: Path) -> Iterator[IO[bytes]]:
    """The path gets all that is written, for its owner alone, or stays as it is."""
    try:
        descriptor, draft = mkstemp(dir=path.parent, prefix=".annalis-")
        try:
            with open(descriptor, "wb") as file:
                yield file
                file.flush()
                os.fsync(descriptor)
            os.replace(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)
    except OSError as error:
        raise AgentError(ErrorCode.STORE_UNAVAILABLE, f"Cannot write {path}: {error.strerror}.") from None
