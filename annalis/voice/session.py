"""A spoken conversation: audio in, events out, and one turn at a time."""

import asyncio
from collections.abc import Awaitable, Callable, Generator
from contextlib import AsyncExitStack
from contextvars import copy_context
from typing import Any, Self, TypedDict, cast

from annalis.agent import Agent
from annalis.kernel import events as ev
from annalis.kernel.arguments import chosen, refuse_unknown
from annalis.kernel.core.admission import check_user, clear_the_way, is_attended, refuse_a_child
from annalis.kernel.core.interventions import Circumstances, cancel_run
from annalis.kernel.core.state import State
from annalis.kernel.core.terms import Decision
from annalis.kernel.effects.scope import current_scope
from annalis.kernel.errors import AgentError, BudgetSuspended, ErrorCode, InvalidInput, RunSuspended, describe
from annalis.kernel.ids import mint
from annalis.kernel.speech import SAMPLE_BYTES, Transport
from annalis.options import RunOptions
from annalis.voice.minutes import Minutes
from annalis.voice.outlet import AudioEvent, ErrorEvent, InterruptedEvent, Outlet, TurnEvent, VoiceEvent
from annalis.voice.turn import Stage, Turn
from annalis.wiring import Parts

MOST_FRAME_BYTES = 1 << 20
MOST_CHARACTERS = 100_000

_FATAL = ("BUDGET_", "SESSION_", "STORE_", "ENCRYPTION_KEY")
"""Errors that every later turn would meet too."""
_TOOL_SECONDS = 5
"""That a closing runtime waits for a tool which has started."""


class ConnectOptions(TypedDict, total=False):
    session_id: str | None
    """A new one by default."""
    tenant_id: str | None
    user_id: str | None
    run_mode: ev.RunMode
    deps: Any
    invocation_state: dict[str, Any] | None
    record_audio: bool


class VoiceSession:
    """Await it, or enter it with `async with`, to connect. Iterating gives its events, and raises what ended it.

    Audio is 16-bit little-endian mono PCM, at `input_rate` and `output_rate`. It belongs to one event loop.
    """

    input_rate: int
    output_rate: int
    _stage: Stage
    _parts: Parts

    def __init__(self, agent: Agent, options: ConnectOptions) -> None:
        refuse_unknown(options, ConnectOptions)
        chosen("run_mode", options.get("run_mode") or "execute", ev.RunMode)
        session_id = options.get("session_id")
        self.session_id = mint("ses") if session_id is None else session_id
        self._records = bool(options.pop("record_audio", False))
        self._agent, self._options = agent, cast(RunOptions, {**options, "session_id": self.session_id})
        self._stream = agent._stream(self.session_id, self._options)
        self._outlet = Outlet(self._note_output)
        self._turns: dict[Turn, asyncio.Task[None]] = {}
        self._serving: asyncio.Task[None] | None = None
        self._ending = asyncio.Event()
        self._failure: Exception | None = None
        self._resources = AsyncExitStack()
        self._context = copy_context()
        """Of its turns, whoever begins them."""

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        if self._serving is None:
            async with AsyncExitStack() as self._resources:
                await self._open()
                self._resources = self._resources.pop_all()
            self._serving = asyncio.create_task(self._serve())
            self._parts.conversations[self._leave] = asyncio.get_running_loop()
            self._serving.add_done_callback(lambda _: self._parts.conversations.pop(self._leave))
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> VoiceEvent:
        if self._serving is None:
            raise self._unusable()
        return await self._outlet.next()

    async def send_audio(self, audio: bytes) -> None:
        """More of what the microphone hears."""
        self._refuse_unless_open()
        if not isinstance(audio, bytes | bytearray | memoryview):
            raise InvalidInput(f"Audio is bytes of 16-bit PCM, not a {type(audio).__name__}.")
        if (size := memoryview(audio).nbytes) % SAMPLE_BYTES or size > MOST_FRAME_BYTES:
            raise InvalidInput(f"A frame is whole 16-bit samples, up to {MOST_FRAME_BYTES:,} bytes. This has {size:,}.")
        if audio := bytes(audio):
            if self._records:
                self._stage.minutes.record("user", self.input_rate, audio)
            await self._send_audio(audio)

    async def send_text(self, text: str) -> None:
        """Typed input. Like speech, it interrupts the turn under way."""
        self._refuse_unless_open()
        if not (isinstance(text, str) and text.strip() and len(text) <= MOST_CHARACTERS):
            raise InvalidInput(f"send_text takes from 1 to {MOST_CHARACTERS:,} characters of text.")
        await self._send_text(text)

    async def interrupt(self) -> None:
        """Stop the speech, and revoke the calls that have not started. It returns once the turn is over."""
        await self._interrupt("host")
        if not self._is_called_by_its_turn():
            await self._idle()

    async def close(self) -> None:
        """Interrupt, and disconnect once any tool that has started is done."""
        self._end(None)
        await self._interrupt("close")
        if self._serving and not self._is_called_by_its_turn():
            await asyncio.shield(self._serving)

    async def talk(self, transport: Transport) -> None:
        """Connect, and carry the audio both ways until the user hangs up. Other events are dropped."""

        async def microphone() -> None:
            try:
                async for audio in transport.receive(self.input_rate):
                    await self.send_audio(audio)
                self._end(None)
            except Exception as error:
                self._end(error)

        async with self:
            listening = asyncio.create_task(microphone())
            try:
                async for event in self:
                    if isinstance(event, AudioEvent):
                        await transport.play(event.data, self.output_rate, event.played)
                    elif isinstance(event, InterruptedEvent):
                        await transport.clear()
            finally:
                listening.cancel()
                await asyncio.wait([listening])

    async def _prepare(self) -> None:
        """Set the two rates."""
        raise NotImplementedError

    async def _connect(self) -> None:
        pass

    async def _listen(self) -> None:
        """Begin turns, until it is cancelled."""
        raise NotImplementedError

    async def _send_audio(self, audio: bytes) -> None:
        raise NotImplementedError

    async def _send_text(self, text: str) -> None:
        raise NotImplementedError

    async def _open(self) -> None:
        agent, user_id = self._agent, self._options.get("user_id")
        self._resources.enter_context(agent._in_use())
        await self._prepare()
        self._parts = await agent.runtime._parts()
        engine = self._parts.engine
        while await engine.intervene(self._stream, self._make_way, None):
            pass
        minutes = Minutes(engine, await engine.journals.open(self._stream), user_id, self._end)
        self._stage = Stage(agent, self._options, self._outlet, minutes, self.output_rate)
        await self._connect()
        await minutes.write(ev.LineOpened(agent=agent.name, user_id=user_id))

    def _make_way(self, state: State, at: Circumstances) -> Decision | None:
        """End what a conversation left open when its process died. Any other open run makes the session busy."""
        check_user(state, self._options.get("user_id"))
        refuse_a_child(state.lineage, "takes no other run")
        if (run := state.active) and not is_attended(run, at.dead):
            if run.suspended == "question" and run.agent == self._agent.name:  # The first utterance answers it.
                return None
            if run.spoken and run.suspended:
                return cancel_run(state, run.id, "Its voice session was replaced by a new one.", at.dead)
        return clear_the_way(state, "reject", at.dead)

    async def _serve(self) -> None:
        async def until_it_ends(work: Callable[[], Awaitable[None]]) -> None:
            try:
                await work()
            except Exception as error:
                self._end(error)
            self._end(None)

        minutes = self._stage.minutes
        listening, watching = (asyncio.create_task(until_it_ends(work)) for work in (self._listen, minutes.watch))
        try:
            async with self._resources:
                try:
                    await self._ending.wait()
                    await self._interrupt("close")
                    await self._idle()
                    await self._hang_up(listening)
                finally:
                    listening.cancel()
                    watching.cancel()
                    await asyncio.wait([listening, watching])
                await self._idle()  # The user may have spoken meanwhile.
            await minutes.finish()
            failure = self._failure
            code = str(getattr(failure, "code", type(failure).__name__)) if failure else None
            await minutes.write(ev.LineClosed(code=code, message=describe(failure) if failure else ""))
        except Exception as error:
            self._failure = self._failure or error
        finally:
            self._ending.set()
            self._outlet.end(self._failure)

    async def _hang_up(self, listening: asyncio.Task[None]) -> None:
        """The last thing that happens while it still listens."""

    async def _begin(self, turn: Turn) -> None:
        await self._interrupt("user")
        self._turns[turn] = asyncio.create_task(
            self._take(turn, list(self._turns.values())), context=self._context.copy()
        )
        if self._ending.is_set():
            await turn.interrupt("close")

    async def _take(self, turn: Turn, earlier: list[asyncio.Task[None]]) -> None:
        try:
            if earlier:
                await asyncio.wait(earlier)
                earlier.clear()
            await turn.take()
        except (AgentError, RunSuspended) as error:
            if isinstance(error, BudgetSuspended) or str(getattr(error, "code", "")).startswith(_FATAL):
                self._end(error)
            else:
                self._outlet.emit(ErrorEvent(error))
        except Exception as error:
            self._end(error)
        finally:
            del self._turns[turn]
            self._stage.minutes.end_piece("assistant")
            self._outlet.emit(TurnEvent(turn.run_id, turn.costs))
        await self._after(turn)

    async def _after(self, turn: Turn) -> None:
        pass

    def _is_called_by_its_turn(self) -> bool:
        """A tool that hangs up would wait for itself."""
        if (scope := current_scope.get()) is None:
            return False
        return (line.root_session_id if (line := scope.state.lineage) else scope.stream.id) == self.session_id

    async def _interrupt(self, by: ev.Interrupter) -> None:
        for turn in list(self._turns):
            await turn.interrupt(by)

    async def _idle(self) -> None:
        if self._turns:
            await asyncio.wait(self._turns.values())

    def _end(self, failure: Exception | None) -> None:
        if not self._ending.is_set():
            self._failure = failure
            self._ending.set()

    def _leave(self) -> None:
        """Its runtime is closing. What the user said last may be queued behind a tool, which must not take for ever."""
        self._end(AgentError(ErrorCode.STORE_UNAVAILABLE, "The runtime was closed during this conversation."))
        for turn, task in self._turns.items():
            if turn.run_id:
                task.get_loop().call_later(_TOOL_SECONDS, task.cancel)

    def _note_output(self, audio: bytes) -> None:
        if self._records and not self._ending.is_set():
            self._stage.minutes.record("assistant", self.output_rate, audio)

    def _refuse_unless_open(self) -> None:
        if self._serving is None or self._ending.is_set():
            raise self._unusable()

    def _unusable(self) -> Exception:
        if self._serving is None:
            return InvalidInput("The voice session is not connected. Await it, or enter it with async with.")
        return self._failure or InvalidInput("The voice session is closed.")
