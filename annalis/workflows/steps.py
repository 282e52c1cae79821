"""The kinds of step. A function of the state may be sync or async, and may take a `ToolContext` as well."""

import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta
from graphlib import CycleError, TopologicalSorter
from typing import Any, Literal

from annalis.agent import Agent
from annalis.kernel.arguments import chosen, counted, duration, names_of
from annalis.kernel.errors import InvalidInput
from annalis.kernel.events import ToolEffect
from annalis.kernel.ids import checked_id

State = dict[str, Any]
Merge = Literal["error", "overwrite"]

MOST_ITERATIONS = 10_000


@dataclass(frozen=True)
class Step:
    name: str
    _: KW_ONLY
    depends_on: Collection[str] = ()
    """In a graph: the steps that must be done first, and whose changes it sees."""

    def __post_init__(self) -> None:
        if "#" in checked_id("A step's name", self.name):
            raise InvalidInput(f"The step name {self.name!r} holds a #, which marks the rounds of a repeat.")
        names_of(f"depends_on of {self.name!r}", self.depends_on)
        self._check()

    def _check(self) -> None:
        raise InvalidInput(f"Step {self.name!r} must be of one of the kinds, such as FunctionStep.")

    @property
    def inner(self) -> Sequence["Step"]:
        return ()

    def _needs(self, what: str, holds: object) -> None:
        if not holds:
            raise InvalidInput(f"Step {self.name!r} needs {what}.")


@dataclass(frozen=True)
class AgentStep(Step):
    """Runs an agent, a team or a workflow as a child, and sets `<name>_output`."""

    agent: Agent
    input_from: str | Callable[[State], Any] = "input"
    """A key of the state, or a plain function of it."""

    def _check(self) -> None:
        self._needs("an Agent", isinstance(self.agent, Agent))
        self._needs(
            "a key or a plain function as input_from", isinstance(self.input_from, str) or _is_plain(self.input_from)
        )


@dataclass(frozen=True)
class FunctionStep(Step):
    """Calls `run` under the rules of a tool. It returns a patch of the state, or else `<name>_output`."""

    run: Callable[..., Any]
    _: KW_ONLY
    effect: ToolEffect = "unknown"
    idempotent: bool = False
    requires_approval: bool = False
    timeout: float | None = None
    reads: Collection[str] | None = None
    """The only keys that it gets. They are recorded as its arguments, for policies and approvers."""

    def _check(self) -> None:
        self._needs("a function to run", callable(self.run))
        names_of(f"reads of {self.name!r}", self.reads or ())


@dataclass(frozen=True)
class ConditionStep(Step):
    """Takes `steps` if `condition` holds, and else `otherwise`. The answer is recorded, so it is asked once."""

    condition: Callable[..., Any]
    steps: Sequence[Step]
    otherwise: Sequence[Step] = ()

    def _check(self) -> None:
        self._needs("a function as its condition", callable(self.condition))
        check_steps(self.name, self.steps)
        if self.otherwise:
            check_steps(self.name, self.otherwise)

    @property
    def inner(self) -> Sequence[Step]:
        return [*self.steps, *self.otherwise]


@dataclass(frozen=True)
class _Group(Step):
    steps: Sequence[Step]

    @property
    def inner(self) -> Sequence[Step]:
        return self.steps


@dataclass(frozen=True)
class RepeatStep(_Group):
    """Takes `steps` for as long as `condition` holds before a round, and at most `max_iterations` times."""

    condition: Callable[..., Any]
    max_iterations: int

    def _check(self) -> None:
        self._needs("a function as its condition", callable(self.condition))
        self._needs(
            f"at most {MOST_ITERATIONS:,} iterations",
            counted("max_iterations", self.max_iterations, 1) <= MOST_ITERATIONS,
        )
        check_steps(self.name, self.steps)


@dataclass(frozen=True)
class GraphStep(_Group):
    """Starts each step once those that it `depends_on` are done. Their changes join in the order of declaration."""

    _: KW_ONLY
    merge: Merge = "error"
    """What happens when two steps, neither of which follows the other, give one key different values."""
    concurrency: int = 5

    def _check(self) -> None:
        chosen("merge", self.merge, Merge), counted("concurrency", self.concurrency, 1)
        check_steps(self.name, self.steps, in_graph=not isinstance(self, ParallelStep))
        graph = {step.name: step.depends_on for step in self.steps}
        for name, needs in graph.items():
            if unknown := set(needs) - graph.keys():
                raise InvalidInput(
                    f"Step {name!r} depends on {min(unknown)!r}, which is no step of the graph {self.name!r}."
                )
        try:
            TopologicalSorter(graph).prepare()
        except CycleError as cycle:
            raise InvalidInput(f"The graph {self.name!r} has a cycle: {' -> '.join(cycle.args[1])}.") from None


@dataclass(frozen=True)
class ParallelStep(GraphStep):
    """Starts its steps together, each on the same state."""

    _: KW_ONLY
    concurrency: int = 100


@dataclass(frozen=True)
class SleepStep(Step):
    """Waits, durably: a restart does not start the clock again."""

    seconds: float | timedelta

    def _check(self) -> None:
        duration(f"The sleep of {self.name!r}", self.seconds)


@dataclass(frozen=True)
class SignalStep(Step):
    """Waits for `runs.signal`, and sets `<name>_output` to its data."""

    signal: str | None = None
    """By default, the step's name."""
    timeout: float | timedelta | None = None
    """After that, the step fails."""

    def _check(self) -> None:
        checked_id("A signal's name", self.signal or self.name)
        if self.timeout is not None:
            duration(f"The timeout of {self.name!r}", self.timeout)


def check_steps(owner: str, steps: object, in_graph: bool = False) -> None:
    if not (isinstance(steps, list | tuple) and steps):
        raise InvalidInput(f"{owner!r} needs a list of steps.")
    for step in steps:
        if not isinstance(step, Step):
            raise InvalidInput(f"{step!r:.80} in {owner!r} is no step. Wrap it in a FunctionStep or an AgentStep.")
        if step.depends_on and not in_graph:
            raise InvalidInput(f"Step {step.name!r} has depends_on, which counts only directly in a GraphStep.")


def all_of(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        yield from all_of(step.inner)


def _is_plain(function: object) -> bool:
    return callable(function) and not inspect.iscoroutinefunction(function)
