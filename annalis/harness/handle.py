"""A run of a harness, as its caller sees it. All that a handle knows is in the log."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Literal, cast

from annalis.harness.rules import STOPPED
from annalis.harness.service_tools import STEER
from annalis.kernel.arguments import chosen
from annalis.kernel.core.state import State
from annalis.kernel.errors import AgentError, ErrorCode, InvalidInput, RunSuspended
from annalis.kernel.events import RunInput, RunMode
from annalis.kernel.ids import Stream
from annalis.kernel.log.reading import Event
from annalis.kernel.messages import Input
from annalis.kernel.progress import Audience
from annalis.options import ResumeOptions
from annalis.result import AgentResult

if TYPE_CHECKING:
    from annalis.harness.runtime import HarnessRuntime

Status = Literal["completed", "failed", "cancelled", "stopped", "awaiting_input"]
SendMode = Literal["steer", "follow_up"]

_STATUS_OF: dict[str, Status] = {
    ErrorCode.ABORTED: "cancelled",
    ErrorCode.BUDGET_EXCEEDED: "stopped",
    STOPPED: "stopped",
}
_RESTS = ("run.completed", "run.failed", "run.cancelled", "run.suspended")


class HarnessSessionConflict(AgentError):
    """The session has an open run. Nothing was stored."""

    def __init__(self, session_id: str) -> None:
        message = f"Session {session_id!r} has an open run. Reply or send to that, cancel it, or wait for its end."
        super().__init__(ErrorCode.SESSION_BUSY, message, retryable=True)


@dataclass(frozen=True, slots=True)
class HarnessOutcome:
    status: Status
    text: str = ""
    reason: str = ""
    """Why it is not `completed`."""
    result: AgentResult | None = None
    error: AgentError | None = None
    waiting: RunSuspended | None = None
    """With its `question`, its `requests` for approval, or whatever else it waits for."""


class HarnessHandle:
    def __init__(self, harness: "HarnessRuntime", stream: Stream, run_id: str, options: ResumeOptions) -> None:
        self.run_id, self.session_id, self.tenant_id = run_id, stream.id, stream.tenant
        self._harness, self._stream, self._options, self._runtime = harness, stream, options, harness.runtime
        self._work: asyncio.Task[HarnessOutcome] | None = None

    async def result(self) -> HarnessOutcome:
        """Wait until the run ends or needs a person. If nobody is driving it, this process does.

        Cancelling the wait leaves the run alone.
        """
        work = self._work
        if work is None or (work.done() and (work.cancelled() or work.exception() or work.result().waiting)):
            work = await self._go_on()
        return await asyncio.shield(work)

    async def events(self, after: int | None = None) -> AsyncGenerator[Event, None]:
        """Those of the run and its children, past the position `after`, until it has ended or needs a person."""
        if after is None:
            after = (await self._runtime.runs.get(self.run_id, tenant_id=self.tenant_id)).position - 1
        read = partial(self._runtime.events, run_id=self.run_id, tenant_id=self.tenant_id)
        if not await self._rests():
            async with aclosing(read(after=after, follow=True)) as news:
                async for event in news:
                    yield event
                    after = event.position
                    if event.run_id == self.run_id and event.type in _RESTS and await self._rests():
                        break
        async for event in read(after=after):
            yield event

    async def cancel(self, reason: str = "") -> bool:
        """False if the run had already ended."""
        return await self._runtime.runs.cancel(self.run_id, reason=reason, tenant_id=self.tenant_id)

    async def reply(self, answer: Input) -> None:
        """Answer the run's question, and let it go on."""
        run = (await state_of(self._harness, self._stream)).open_run(self.run_id)
        if not (run and run.suspended == "question" and not run.woken):
            raise AgentError(ErrorCode.CONFLICT, f"Run {self.run_id} has no open question, so the reply was not added.")
        await self._steer(answer)

    async def send(self, input: Input, mode: SendMode = "steer") -> "HarnessHandle":
        """Steer this run, or queue another behind it. It returns the handle of the run that has the input."""
        if chosen("mode", mode, SendMode) == "follow_up":
            submission = {"on_busy": "queue", "run_mode": await self._mode()}
            return await self._harness._submit(input, self._stream, self._options, submission)
        if not self._harness._driver.function:
            await self._steer(input)
        elif isinstance(input, str):
            await self._harness._runs.signal(self.run_id, STEER, input, tenant_id=self.tenant_id)
        else:
            raise InvalidInput("A custom driver is steered with text only.")
        return self

    async def _mode(self) -> RunMode:
        first = (await self._runtime.runs.get(self.run_id, tenant_id=self.tenant_id)).position
        read = self._runtime.events(self.session_id, run_id=self.run_id, after=first - 1, tenant_id=self.tenant_id)
        async with aclosing(read):
            return cast(RunInput, (await anext(read)).data).mode

    async def _steer(self, input: Input) -> None:
        await self._harness._resources.open()
        await self._harness._runs.steer(self.run_id, input, tenant_id=self.tenant_id)
        await self._go_on()

    async def _go_on(self) -> asyncio.Task[HarnessOutcome]:
        await self._harness._resources.open()
        self._work = self._harness._spawn(self._drive())
        return self._work

    async def _drive(self) -> HarnessOutcome:
        agent = self._harness.agent
        try:
            audience = Audience(agent.options.events, streaming=False)
            result = await agent._drive(self._stream, self.run_id, self._options, audience)
        except RunSuspended as pause:
            return HarnessOutcome("awaiting_input", reason=str(pause), waiting=pause)
        except AgentError as error:
            if error.costs is None:  # It is not how the run ended.
                raise
            outcome = HarnessOutcome(_STATUS_OF.get(error.code, "failed"), reason=error.message, error=error)
        else:
            outcome = HarnessOutcome("completed", result.text, result=result)
            if result.stop_reason == "max_steps":
                outcome = HarnessOutcome("stopped", result.text, "The agent has used all of its max_steps.", result)
        for run in (await state_of(self._harness, self._stream)).open_runs[:1]:
            if run.submitted and run.agent == agent.name and not run.epoch:  # A follow-up, whose caller may have left.
                await HarnessHandle(self._harness, self._stream, run.id, self._options)._go_on()
        return outcome

    async def _rests(self) -> bool:
        state = await state_of(self._harness, self._stream)
        return not state.open_run(self.run_id) or state.needs_a_person


async def state_of(harness: "HarnessRuntime", stream: Stream) -> State:
    return (await (await harness.runtime._parts()).engine.journals.open(stream)).state
