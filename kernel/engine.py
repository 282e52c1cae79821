"""Starts drivers, and holds what they share: a store, its journals, and this process's lease."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar, copy_context
from datetime import UTC, datetime
from typing import Any, cast

from annalis.kernel import events as ev
from annalis.kernel.accounting.treasury import ReadSpending, Treasury
from annalis.kernel.background import Background
from annalis.kernel.core.admission import check_user, clear_the_way, join
from annalis.kernel.core.interventions import ApprovalDecision, Circumstances, decide_approval
from annalis.kernel.core.state import Run, State
from annalis.kernel.core.terms import Decision, Opening, Role, Turn
from annalis.kernel.driver import Driver
from annalis.kernel.effects.scope import Blueprint, Caller
from annalis.kernel.errors import AgentError, ErrorCode
from annalis.kernel.family import waiting_below, with_children
from annalis.kernel.folding import SnapshotLoader, end_of_run, fold, starting_point
from annalis.kernel.ids import Stream, mint
from annalis.kernel.journal import Draft, Journal, Journals
from annalis.kernel.log.chain import Head, Write
from annalis.kernel.log.erasure import wiped_at
from annalis.kernel.log.keyring import KEYS_STREAM
from annalis.kernel.log.reading import decode_facts
from annalis.kernel.log.record import Prepared, prepare
from annalis.kernel.outbox import Parcel
from annalis.kernel.owners import Owners
from annalis.kernel.signals import Signal, settle, wait_while
from annalis.kernel.stores.port import Conflict, Store, refuse_if_read_only
from annalis.kernel.verdict import verdict
from annalis.kernel.watch import Watch

NewStreams = Mapping[Stream, Sequence[ev.EventData | Prepared]]

_CLOSING_SECONDS = 5

_enclosing: ContextVar[tuple[Driver, ...]] = ContextVar("drivers", default=())
"""The drivers whose tools or hooks led to the current task."""

logger = logging.getLogger("annalis")


class Engine:
    def __init__(
        self,
        store: Store,
        background: Background,
        load_snapshot: SnapshotLoader,
        on_commit: Callable[[], None],
        spending: ReadSpending,
        lease_seconds: float,
    ) -> None:
        self.store = store
        self.watch = Watch(store, on_commit)
        self.journals = Journals(store, self.watch, load_snapshot)
        self.owners = Owners(store, lease_seconds)
        self.treasury = Treasury(store, spending)
        self._background, self._load_snapshot = background, load_snapshot
        self._drivers: dict[Driver, asyncio.Task[None]] = {}
        self._unfinished: set[object] = set()
        self.closing = False

    async def drive(
        self,
        stream: Stream,
        run_id: str,
        agent: Blueprint,
        caller: Caller,
        opening: Opening | None = None,
        *,
        user_id: str | None = None,
        register: bool = False,
        role: Role = "run",
    ) -> tuple[Run, State]:
        """Drive until `run_id` completes, and return it with its session. Raise if it fails or must wait.

        A child that must wait is returned, open.

        With `register`, the run's id is taken for the whole tenant in the commit that records `opening`.
        `Conflict` then means that another caller has taken it.
        """
        refuse_if_read_only(self.store)
        journal = self.journals.get(stream)
        if any(outer.is_driving(journal) for outer in _enclosing.get()):
            message = f"A tool or hook of session {stream.id!r} started a run in it, which would wait for itself."
            raise AgentError(ErrorCode.SESSION_BUSY, f"{message} Give that run another session_id.")
        turn = Turn(agent.plan, run_id, await self.owners.enter(), mint, opening=opening, user_id=user_id)
        if self.closing:
            raise AgentError(ErrorCode.STORE_UNAVAILABLE, "The runtime is closed.")
        turn.role, turn.seeds, turn.agent = role, agent.seeds, agent.alias or agent.plan.name
        turn.brings_input, caller.audience.run_id = opening is not None, run_id
        turn.erasures = caller.audience.erasures
        driver = Driver(self, journal, agent, caller, turn, [registration(stream, run_id)] if register else ())
        for parent in _enclosing.get()[-1:] if role == "child" else ():
            parent.children.add(driver)
            driver.minds, caller.audience.root = parent.minds, parent.audience.root or parent.audience
        # A task of its own, so that the caller's cancellation never lands in the middle of a commit.
        (context := copy_context()).run(_enclosing.set, (*_enclosing.get(), driver))
        task = self._drivers[driver] = asyncio.create_task(driver.run(), context=context)
        task.add_done_callback(lambda _: self._part_with(driver, stream))
        try:
            await asyncio.shield(driver.answered)
        except asyncio.CancelledError as cancellation:
            (driver.dismiss if role in ("worker", "child") else driver.cancel)("Its caller cancelled it.")
            with suppress(Exception):
                await asyncio.shield(driver.answered)
            if (last := driver.final.last) and last.id == run_id:
                with suppress(AgentError):
                    vars(cancellation)["costs"] = (await with_children(self.journals, stream, last)).costs()
            raise
        finally:
            self.journals.keep(journal)
        await caller.audience.caught_up()
        if role == "child" and (run := driver.final.open_run(run_id)):
            return run, driver.final
        if turn.cancel_reason and not (driver.final.last and driver.final.last.id == run_id):
            raise AgentError(ErrorCode.ABORTED, f"Run {run_id} was cancelled. {turn.cancel_reason}")
        return await self.outcome(stream, driver.final, run_id, user_id, driver.errors)

    def _part_with(self, driver: Driver, stream: Stream) -> None:
        if (task := self._drivers.pop(driver)).cancelled():
            driver.answered.cancel()
        else:
            settle(driver.answered, task.exception())
        driver.minds |= {agent.memory for agent in driver.agents if agent.memory}
        if (run := driver.final.last) and run.children and run.epoch > 1:  # Some may have ended under earlier drivers.
            driver.minds |= driver.agent.minds()
        for mind in () if driver.final.lineage else driver.minds:
            mind.learn(self, (stream, driver.final))

    async def intervene(
        self,
        stream: Stream,
        decide: Callable[[State, Circumstances], Decision | None],
        actor: str | None,
        run_id: str | None = None,
    ) -> Decision | None:
        """Commit what `decide` makes of a session. A caller's `run_id` is taken with it, as a name for that run."""
        refuse_if_read_only(self.store)
        journal = await self.journals.open(stream)
        dead = await self.owners.dead(run.owner for run in journal.state.open_runs)

        def build(draft: Draft) -> Decision | None:
            if decision := decide(draft.state, Circumstances(dead, datetime.now(UTC), draft.digest)):
                draft.add(decision.run_id, *decision.events)
                draft.writes += [registration(stream, run_id, decision.run_id)] if run_id else []
            return decision

        return await journal.append(build, actor)

    async def submit(
        self,
        stream: Stream,
        run_id: str,
        opening: Opening,
        actor: str | None,
        register: bool,
        only_to_join: bool = False,
    ) -> str | None:
        """Let input join the open run or, failing that, queue it for a worker. Return the run that has it."""
        refuse_if_read_only(self.store)
        journal, new = await self.journals.open(stream), cast(ev.RunInput, opening.started.data)
        dead = await self.owners.dead(run.owner for run in journal.state.open_runs)

        def build(draft: Draft) -> str | None:
            steering = [ev.RunSteered(steer_id=mint("in"), input=new.input or ""), *opening.notes]
            if joined := join(draft.state, new, opening.on_busy, steering, dead):
                draft.add(joined.run_id, *joined.events)
            elif only_to_join:
                return None
            else:
                while decision := clear_the_way(draft.state, opening.on_busy, dead):
                    draft.add(decision.run_id, *decision.events)
                draft.add(run_id, opening.for_user(draft.state.user_id), *opening.notes)
            draft.writes += [registration(stream, run_id, joined and joined.run_id)] if register else []
            return joined.run_id if joined else run_id

        return await journal.append(build, actor)

    def hand_over(self, agents: Sequence[Blueprint], at_once: bool) -> None:
        for driver in list(self._drivers):
            if any(driver.agent is agent for agent in agents):
                driver.hand_over(at_once)

    async def decide_approval(
        self, stream: Stream, approval_id: str, decision: ApprovalDecision, actor: str
    ) -> Decision | None:
        return await self.intervene(
            stream, lambda state, at: decide_approval(state, approval_id, decision, at), decision.actor or actor
        )

    async def commit(self, *writes: Write) -> None:
        """Append to streams whose state no journal needs to know first. It may raise `Conflict`."""
        refuse_if_read_only(self.store)
        await self.store.append(writes)
        for write in writes:
            self.watch.announce(write.stream, write.head.seq)

    async def create_streams(self, streams: NewStreams, actor: str | None, also: Sequence[Write] = ()) -> None:
        """Store the first events of all of them, or raise `Conflict` for one that exists."""
        refuse_if_read_only(self.store)
        while True:
            try:
                return await self.commit(*also, *await self.first_writes(streams, actor))
            except Conflict as conflict:
                if conflict.key != KEYS_STREAM:
                    raise
                await self.store.keys.load()

    async def first_writes(self, streams: NewStreams, actor: str | None) -> list[Write]:
        writes = []
        for stream, events in streams.items():
            draft = await self.journals.get(stream).draft(actor)
            if draft.write.expected:
                raise Conflict(stream.key)
            draft.add(None, *events)
            writes += draft.writes
        return writes

    async def wait_until(self, stream: Stream, holds: Callable[[State], bool]) -> State:
        news = Signal()
        with self.watch.listening(stream.key, news.set):
            while not holds(state := (await self.journals.open(stream)).state):
                if not self.watch.closed:
                    await news.wait()
                if self.watch.closed:
                    raise AgentError(ErrorCode.STORE_UNAVAILABLE, "The runtime was closed while this call waited.")
        return state

    async def outcome(
        self,
        stream: Stream,
        state: State,
        run_id: str,
        user_id: str | None = None,
        errors: dict[str, Exception] | None = None,
    ) -> tuple[Run, State]:
        """Return or raise what the log says of a run."""

        def has_ended(state: State) -> bool:
            return state.last is not None and state.last.id == run_id

        check_user(state, user_id)
        if not state.open_run(run_id) and not has_ended(state):
            store, key, load = self.store, stream.key, self._load_snapshot
            start = await starting_point(store, key, load, await end_of_run(store, key, run_id), state)
            state, head, _ = await fold(store, key, start, until=lambda _, state: has_ended(state), load=load)
            if state.last and state.last.completed and head.seq < await wiped_at(store, key):
                raise AgentError(ErrorCode.SESSION_ERASED, f"Run {run_id} completed, and its answer has been erased.")
        run, below = state.open_run(run_id) or state.last, await waiting_below(self.journals, stream, state)
        if run is None or run.id != run_id:
            raise AgentError(ErrorCode.NOT_FOUND, f"Session {stream.id!r} has no run {run_id!r}.")
        whole = await with_children(self.journals, stream, run) if run.children else run
        return verdict(stream, state, whole, errors or {}, below), state

    async def registered(self, tenant_id: str, run_id: str) -> tuple[str, str] | None:
        """The session and the run that a caller's id stands for."""
        for row in await self.store.read_stream(Stream(tenant_id, "run", run_id).key):
            if isinstance(event := decode_facts(row).data, ev.RunRegistered):
                return event.session_id, event.steered or run_id
        return None

    def deliver(self, journal: Journal, parcel: Parcel) -> None:
        """Commit a parcel whose driver is gone. It is safe in any thread."""

        async def commit() -> None:
            try:
                await journal.append(lambda draft: parcel.add_to(draft, owner=""))
                parcel.settle()
            except Conflict as conflict:
                parcel.settle(conflict)
            except AgentError as error:
                logger.warning("A late event of run %s was not recorded: %s", parcel.run_id, error)
                parcel.settle(error)
            finally:
                self._unfinished.discard(parcel)

        self._unfinished.add(parcel)
        try:
            self._background.submit(commit())
        except RuntimeError:
            logger.warning("A late event of run %s was not recorded: its runtime is closed.", parcel.run_id)
            parcel.settle(AgentError(ErrorCode.STORE_UNAVAILABLE, "The runtime is closed."))

    def deliver_after(self, call: Future[Any], journal: Journal, parcel: Callable[[], Parcel]) -> None:
        def ended(call: Future[Any]) -> None:
            self.deliver(journal, parcel())
            self._unfinished.discard(call)

        self._unfinished.add(call)
        call.add_done_callback(ended)

    async def cancel_drivers(self, reason: str, agent: Blueprint | None = None) -> None:
        """Cancel the runs that are under way, or one agent's, and give their last events a moment."""
        tasks = []
        for driver, task in self._drivers.copy().items():
            if agent is None or driver.agent is agent:
                driver.dismiss(reason)
                tasks.append(task)
        await wait_while(
            lambda: any(not task.done() and task.get_loop().is_running() for task in tasks), _CLOSING_SECONDS
        )

    async def close(self) -> None:
        self.closing = True
        await self.cancel_drivers("Its runtime was closed.")
        await wait_while(lambda: bool(self._unfinished), _CLOSING_SECONDS)
        self.watch.close()
        await self.owners.close()


def registration(session: Stream, run_id: str, steered: str | None = None) -> Write:
    write = Write(Stream(session.tenant, "run", run_id).key, Head())
    write.add(prepare(ev.RunRegistered(session_id=session.id, steered=steered)))
    return write
