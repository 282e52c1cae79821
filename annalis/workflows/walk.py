"""A workflow as a program. Given the same results, it comes to the same state, in whatever order they arrive."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from heapq import heappop, heappush
from typing import Any, Literal, NamedTuple

from annalis.kernel.arguments import duration
from annalis.kernel.core.flow import Ask, Join
from annalis.kernel.core.state import Call
from annalis.kernel.errors import AgentError, ErrorCode, describe
from annalis.kernel.messages import text_of
from annalis.kernel.values import as_text, copied, pack
from annalis.workflows.steps import (
    AgentStep,
    ConditionStep,
    FunctionStep,
    GraphStep,
    RepeatStep,
    SignalStep,
    SleepStep,
    State,
    Step,
    all_of,
)


class StepResult(NamedTuple):
    name: str
    """In a repeat, with its round: `draft#2`."""
    status: Literal["done", "error", "skipped"]
    error: str | None = None


@dataclass(slots=True)
class Progress:
    """What some steps came to."""

    patch: State = field(default_factory=dict)
    results: list[StepResult] = field(default_factory=list)
    failure: tuple[ErrorCode, str] | None = None
    """The first."""
    answer: Any = None
    """Of the last agent."""

    def add(self, other: "Progress") -> None:
        self.patch |= other.patch
        self.results += other.results
        self.failure, self.answer = self.failure or other.failure, self.answer if other.answer is None else other.answer


Walking = Generator[Ask | Join, Any, Progress]


class Walk(NamedTuple):
    stops: bool
    """Whether the first failure ends it."""
    errand: str
    """A digest of the run's input. It tells a function step without arguments from the same step of other runs."""
    round: str = ""

    def sequence(self, steps: Sequence[Step], state: State) -> Walking:
        whole = Progress()
        for step in steps:
            whole.add((yield from self.step(step, state | whole.patch)))
        return whole

    def step(self, step: Step, state: State) -> Walking:
        done = yield from self._take(step, state)
        if done.failure and self.stops:
            raise AgentError(*done.failure)
        return done

    def _take(self, step: Step, state: State) -> Walking:
        key = step.name + self.round
        if isinstance(step, GraphStep):
            done = yield from self._graph(step, state)
        elif isinstance(step, ConditionStep):
            done = yield from self._condition(step, state)
        elif isinstance(step, RepeatStep):
            done = yield from self._repeat(step, state)
        else:
            try:
                ask = _ask(step, key, state, self.errand + self.round)
            except Exception as error:
                return _failed(key, f"It has no input. {describe(error)}")
            return _outcome(step, key, (yield ask))
        if not done.results or done.results[-1].name != key:
            done.results.append(StepResult(key, "error", done.failure[1]) if done.failure else StepResult(key, "done"))
        return done

    def _condition(self, step: ConditionStep, state: State) -> Walking:
        call = yield Ask(key := step.name + self.round, step.name, given=state)
        if call.is_error:
            (done := self._skipped(step.inner)).add(_failed(key, _cause(call)))
            return done
        taken, other = (step.steps, step.otherwise) if call.output else (step.otherwise, step.steps)
        (done := (yield from self.sequence(taken, state))).add(self._skipped(other))
        return done

    def _repeat(self, step: RepeatStep, state: State) -> Walking:
        whole = Progress()
        for number in range(1, step.max_iterations + 1):
            inner = self._replace(round=f"{self.round}#{number}")
            call = yield Ask(step.name + inner.round, step.name, given=state | whole.patch)
            if call.is_error:
                whole.add(_failed(step.name + self.round, _cause(call)))
            if call.is_error or not call.output:
                break
            whole.add((yield from inner.sequence(step.steps, state | whole.patch)))
        return whole

    def _graph(self, graph: GraphStep, state: State) -> Walking:
        steps, order = {step.name: step for step in graph.steps}, _in_order(graph.steps)
        behind: dict[str, set[str]] = {}
        for name in order:
            behind[name] = {earlier for need in steps[name].depends_on for earlier in (need, *behind[need])}
        waiting, done, spoiled, running = list(order), dict[str, Progress](), set[str](), 0

        def joined(names: Sequence[str]) -> Progress:
            return _joined(graph, self.round, {name: done[name] for name in names}, behind)

        while True:
            starting: dict[str, Walking] = {}
            for name in [] if spoiled and self.stops else waiting:
                if running + len(starting) == graph.concurrency:
                    break
                if behind[name] <= done.keys() and not behind[name] & spoiled:
                    if (
                        seen := joined([each for each in order if each in behind[name]] if behind[name] else [])
                    ).failure:
                        spoiled.add(name)  # The join of all will name the conflict.
                    else:
                        starting[name] = self.step(steps[name], state | seen.patch)
            waiting = [name for name in waiting if name not in starting and name not in spoiled]
            if not (running or starting):
                break
            name, done[name] = yield Join(starting)
            running += len(starting) - 1
            spoiled |= {name} if done[name].failure else set()
        done |= {name: self._skipped([steps[name]]) for name in order if name not in done}
        return joined(order)

    def _skipped(self, steps: Sequence[Step]) -> Progress:
        return Progress(results=[StepResult(step.name + self.round, "skipped") for step in all_of(steps)])


def _ask(step: Step, key: str, state: State, errand: str) -> Ask:
    if isinstance(step, AgentStep):
        source = step.input_from
        return Ask(
            key, step.name, {"input": as_text(state[source] if isinstance(source, str) else source(copied(state)))}
        )
    if isinstance(step, FunctionStep):
        given = state if step.reads is None else {name: state[name] for name in step.reads}
        if step.requires_approval or step.reads is not None:
            return Ask(key, step.name, given, given)
        return Ask(key, step.name, {} if step.effect == "read" else {"for": errand}, given)
    if isinstance(step, SleepStep):
        return Ask(key, step.name, {"seconds": duration("seconds", step.seconds).total_seconds()})
    assert isinstance(step, SignalStep)
    seconds = step.timeout and duration("timeout", step.timeout).total_seconds()
    return Ask(key, step.name, {"signal": step.signal or step.name, "seconds": seconds})


def _outcome(step: Step, key: str, call: Call) -> Progress:
    if call.is_error:
        return _failed(key, _cause(call))
    output, patch = call.output, {f"{step.name}_output": call.output}
    if isinstance(step, FunctionStep | SleepStep) and (output is None or isinstance(output, Mapping)):
        patch = dict(output or {})
    return Progress(patch, [StepResult(key, "done")], answer=output if isinstance(step, AgentStep) else None)


def _cause(call: Call) -> str:
    return text_of(call.content).removeprefix(f"{call.name} failed. ")


def _failed(key: str, cause: str, code: ErrorCode = ErrorCode.STEP_FAILED) -> Progress:
    return Progress(results=[StepResult(key, "error", cause)], failure=(code, f"Step {key!r} failed: {cause}"))


def _joined(graph: GraphStep, round_: str, parts: Mapping[str, Progress], behind: Mapping[str, set[str]]) -> Progress:
    """`parts` are in order. With a conflict, none of their changes counts."""
    whole, writers = Progress(), dict[str, list[str]]()
    for name, part in parts.items():
        whole.add(part)
        for key in part.patch:
            writers[key] = [*(other for other in writers.get(key, ()) if other not in behind[name]), name]
    for key, names in writers.items() if graph.merge == "error" else ():
        for other in names[1:]:
            if pack(parts[other].patch[key]) != pack(parts[names[0]].patch[key]):
                cause = f"{names[0]!r} and {other!r} set {key!r} to different values."
                whole.add(_failed(graph.name + round_, cause, ErrorCode.MERGE_CONFLICT))
                whole.patch = {}
                return whole
    return whole


def _in_order(steps: Sequence[Step]) -> list[str]:
    """That of their declaration, except that none comes before one that it depends on."""
    places, order, ready = {step.name: place for place, step in enumerate(steps)}, [], list[int]()
    (sorter := TopologicalSorter({step.name: step.depends_on for step in steps})).prepare()
    while sorter.is_active():
        for name in sorter.get_ready():
            heappush(ready, places[name])
        order.append(steps[heappop(ready)].name)
        sorter.done(order[-1])
    return order
