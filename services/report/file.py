"""Saving a report, which holds private text."""

from collections.abc import Iterable
from pathlib import Path

from annalis import InvalidInput
from annalis.private_file import private_file
from annalis.services.report.page import OPENING


def check_place(path: Path) -> None:
    """Only an earlier report is replaced, so a slip cannot cost the store or any other file."""
    if not path.parent.is_dir():
        raise InvalidInput(f"There is no folder {str(path.parent)!r} to write the report in.")
    if path.exists() and not (path.is_file() and _start_of(path) in (b"", OPENING.encode())):
        raise InvalidInput(f"{str(path)!r} exists and is no report. Remove it, or choose another name.")


def save(path: Path, parts: Iterable[str]) -> None:
    with private_file(path) as file:
        file.writelines(part.encode() for part in parts)


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(len(OPENING))
