"""The port through which runs are traced. With no `Trace`, nothing of it runs."""

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from annalis.kernel.journal import Draft


class Trace(Protocol):
    """It follows one caller's driver, which may also finish runs ahead of the caller's. It never raises."""

    def begin(self) -> str | None:
        """New input is about to be recorded. Return the W3C `traceparent` that its run is to keep."""

    def committed(self, draft: "Draft") -> None:
        """The driver has committed these events. The effects that they announce have not yet begun."""

    def inside(self, run_id: str, part: str | None = None) -> AbstractContextManager[object]:
        """Make current the span of a call or an attempt, by its id, or else that of the run."""

    def end(self) -> None:
        """The caller has left. What is committed after this still comes, and is followed by another `end`."""
