"""Replay as a test: would today's agent have done what a recorded session did?"""

import asyncio
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any, TypedDict, Unpack

from annalis.agent import Agent
from annalis.history import no_session
from annalis.kernel import events as ev
from annalis.kernel.arguments import refuse_unknown
from annalis.kernel.background import run_blocking
from annalis.kernel.engine import Engine
from annalis.kernel.errors import AgentError, ErrorCode, InvalidInput
from annalis.kernel.ids import DEFAULT_TENANT, Stream
from annalis.rehearsal.comparison import Comparison
from annalis.rehearsal.player import Player
from annalis.rehearsal.recording import Recording, recording_of
from annalis.rehearsal.report import Divergence, ReplayReport
from annalis.runtime import Runtime
from annalis.wiring import Wiring

__all__ = ["Divergence", "ReplayOptions", "ReplayReport", "assert_replays", "check_replay"]


class ReplayOptions(TypedDict, total=False):
    runtime: Runtime | None
    """Where the session is. By default, in the agent's store."""
    source: str | os.PathLike[str] | None
    """In its place: a store's URL, or the path of an export."""
    tenant_id: str
    deps: Any
    """For hooks, in the place of what the agent's `deps` function gives."""
    invocation_state: dict[str, Any] | None


async def check_replay(
    agent: Agent | Sequence[Agent], session_id: str, **options: Unpack[ReplayOptions]
) -> ReplayReport:
    """Compare an agent with its runs in a session, and their children. It writes nothing, and calls no model or tool.

    A list must have an agent for every run. If there is nothing to compare, it raises.
    """
    refuse_unknown(options, ReplayOptions)
    agents, stream = _by_name(agent), Stream.session(session_id, options.get("tenant_id", DEFAULT_TENANT))
    async with _opened(next(iter(agents.values())), options) as wiring:
        engine = (await wiring()).engine
        if not (recording := await recording_of(engine, stream)):
            raise no_session(stream.id, stream.tenant)
        return await _compared(engine, recording, agents, isinstance(agent, Agent), options)


async def _compared(
    engine: Engine, recording: Recording, agents: Mapping[str, Agent], is_single: bool, options: ReplayOptions
) -> ReplayReport:
    session_id, moments, erased = recording.stream.id, recording.moments, recording.erased
    ran = {moment.event.agent for moment in moments if isinstance(moment.event, ev.RunStarted)}
    absent = ", ".join(map(repr, sorted(ran - agents.keys())))
    if absent and not (is_single and agents.keys() <= ran):
        given = ", ".join(map(repr, agents))
        raise InvalidInput(f"Session {session_id!r} has runs of {absent}, and the check was given only {given}.")
    notes = [f"Not compared: the runs of {absent}."] * bool(absent)
    notes += [f"Not compared: what came before the erasure at event {erased}."] * bool(erased)
    players = {name: _player(agents[name], options) for name in ran & agents.keys()}
    comparison = Comparison(engine, recording, players)
    report = await comparison.report(notes)
    # The log does not say whether its runs had one dict, as in an agent's own session, or a copy each.
    sharing = {
        name: replace(player, shares_invocation_state=True)
        for name, player in players.items()
        if options.get("invocation_state") is not None or agents[name].options.invocation_state is not None
    }
    if not report and sharing and comparison.found.wrote_invocation_state:
        notes += ["It replays only if its runs share one invocation_state, as in an agent's own session."]
        report = await Comparison(engine, recording, players | sharing).report(notes) or report
    if report and not (report.requests or report.decisions):
        code, since = (ErrorCode.SESSION_ERASED, " since it was erased") if erased else (ErrorCode.NOT_FOUND, "")
        raise AgentError(code, f"Session {session_id!r} has had no request or decision to compare{since}.")
    return report


def assert_replays(agent: Agent | Sequence[Agent], session_id: str, **options: Unpack[ReplayOptions]) -> ReplayReport:
    """`check_replay` for a test, sync or async: it is not awaited. It raises `AssertionError` with the diff."""
    __tracebackhide__ = True
    if not (report := run_blocking(check_replay(agent, session_id, **options))):
        raise AssertionError(str(report))
    return report


def _by_name(given: Agent | Sequence[Agent]) -> Mapping[str, Agent]:
    listed = given if isinstance(given, list | tuple) else [given]
    agents = {agent.name: agent for agent in listed if isinstance(agent, Agent)}
    if not agents or len(agents) < len(listed):
        raise InvalidInput("A replay is checked against an Agent, or a list of agents with different names.")
    return agents


@asynccontextmanager
async def _opened(agent: Agent, options: ReplayOptions) -> AsyncIterator[Wiring]:
    runtime, source = options.get("runtime"), options.get("source")
    if source is not None:
        if runtime is not None:
            raise InvalidInput("Give a runtime or a source, not both.")
        url = source if isinstance(source, str) and "://" in source else None
        async with Runtime(url or "memory://", nats="", read_only=bool(url)) as runtime:
            if not url:
                await runtime.import_file(source)
            yield runtime._parts
    elif (parts := (runtime or agent.runtime)._parts).if_open:
        yield parts
    else:  # Opening it as it is would create its store, and relay to NATS.
        reader = Wiring(parts._settings._replace(read_only=True, bus=None))
        try:
            yield reader
        finally:
            await asyncio.wrap_future(reader.close())


def _player(agent: Agent, options: ReplayOptions) -> Player:
    if (shared := options.get("invocation_state")) is None:
        shared = agent.options.invocation_state or {}
    given = options.get("deps")
    return Player(agent._blueprint, agent.options.deps if given is None else lambda *_: given, shared)
