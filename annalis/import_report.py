"""What an import did."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class ImportReport:
    sessions: list[str]
    """The ids of the sessions that the file holds."""
    events: int
    """How many were added."""
    skipped: int
    """How many were there already."""
    warnings: list[str]
    """What was mended, or left out, and where."""
