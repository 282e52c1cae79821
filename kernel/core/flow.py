"""Programs: what decides for a team or a workflow, in the place of a model.

A program is a generator that yields what it needs and is sent the results. It must depend on nothing else, because
after a restart it is run again from its start, and given the recorded results in their recorded order.
"""

from collections import deque
from collections.abc import Callable, Generator, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from annalis.kernel.core.state import Call
from annalis.kernel.messages import ChatMessage

Steps = Generator["Ask | Join", Any, Any]


class Ask(NamedTuple):
    """A call of one of the agent's tools. It is answered with the `Call`, once that is done."""

    key: str
    """No other in the run has it."""
    tool: str | None
    """With none, `args` is recorded, and comes back as the output, now and after any restart."""
    args: Mapping[str, Any] = {}
    given: object = None
    """What the tool gets in the place of `args`. It is not stored."""


class Join(NamedTuple):
    """Start these as well, and wait for any that were started. It is answered with that one's name and result."""

    start: Mapping[Any, Steps] = {}


class Brief(NamedTuple):
    input: ChatMessage
    history: Callable[[], list[ChatMessage]]
    """The session's messages before it."""


class Finish(NamedTuple):
    """What a program returns. To fail the run, it raises `AgentError`."""

    text: str
    value: Any = None


Program = Callable[[Brief], Steps]


def asking(ask: Ask) -> Generator[Ask, Call, Call]:
    return (yield ask)


def together(programs: Sequence[Steps]) -> Generator[Join, Any, list[Any]]:
    """Their results, in their own order."""
    results: dict[int, Any] = {}
    while len(results) < len(programs):
        index, results[index] = yield Join({} if results else dict(enumerate(programs)))
    return [results[index] for index in range(len(programs))]


@dataclass(slots=True)
class _Strand:
    steps: Steps
    parent: "_Strand | None" = None
    name: Hashable = None
    finished: deque[tuple[Hashable, Any]] = field(default_factory=deque)
    joining: bool = False


class Flow:
    """A program under way."""

    def __init__(self, steps: Steps) -> None:
        self.asked: dict[str, tuple[Ask, _Strand]] = {}
        """What it waits for, in the order of asking."""
        self.outcome: Finish | Exception | None = None
        self.heard: Sequence[Call] = ()
        self._ready: deque[tuple[_Strand, Any]] = deque([(_Strand(steps), None)])
        self._run()

    def continues_into(self, results: Sequence[Call]) -> bool:
        """Not if it has heard a result from a commit that then lost its race."""
        count = len(self.heard)
        return not count or (count <= len(results) and results[count - 1] is self.heard[-1])

    def hear(self, results: Sequence[Call]) -> None:
        for call in results[len(self.heard) :]:
            if waiting := self.asked.pop(call.key or "", None):
                self._ready.append((waiting[1], call))
                self._run()
        self.heard = results

    def _run(self) -> None:
        while self._ready and self.outcome is None:
            strand, value = self._ready.popleft()
            try:
                self._note(strand, strand.steps.send(value))
            except StopIteration as end:
                if strand.parent is None:
                    self.outcome = end.value
                else:
                    strand.parent.finished.append((strand.name, end.value))
                    self._wake(strand.parent)
            except Exception as error:
                self.outcome = error

    def _note(self, strand: _Strand, need: object) -> None:
        if isinstance(need, Ask):
            self.asked[need.key] = need, strand
        elif isinstance(need, Join):
            self._ready += [(_Strand(steps, strand, name), None) for name, steps in need.start.items()]
            strand.joining = True
            self._wake(strand)
        else:
            raise TypeError("it waited for something that is not recorded")

    def _wake(self, strand: _Strand) -> None:
        if strand.joining and strand.finished:
            strand.joining = False
            self._ready.append((strand, strand.finished.popleft()))
