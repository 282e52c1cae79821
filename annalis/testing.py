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
from annalis.kernel.callables import resolved
from annalis.kernel.errors import AgentError, ErrorCode, InvalidInput
from annalis.kernel.ids import DEFAULT_TENANT, Stream
from annalis.kernel.log.erasure import erasures_of
from annalis.rehearsal.comparison import Comparison, Player
from annalis.rehearsal.recording import moments_of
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
    """Compare an agent with its runs in a session. It writes nothing, and calls no model and no tool.

    A list must have an agent for every run. If there is nothing to compare, it raises.
    """
    refuse_unknown(options, ReplayOptions)
    agents, stream = _by_name(agent), Stream.session(session_id, options.get("tenant_id", DEFAULT_TENANT))
    async with _opened(next(iter(agents.values())), options) as wiring:
        engine = (await wiring()).engine
        journal = await engine.journals.open(stream)
        if not (last := journal.folded.head.seq):
            raise no_session(stream.id, stream.tenant)
        erased = max((each.row.seq for each in await erasures_of(engine.store, stream.key)), default=0)
        moments = await moments_of(engine.store, stream.key, erased, last)
    if unreadable := journal.state.unreadable:
        raise AgentError(ErrorCode.STORE_NEWER, f"The session holds a {unreadable!r} event. Upgrade to check it.")
    ran = {moment.event.agent for moment in moments if isinstance(moment.event, ev.RunStarted)}
    absent = ", ".join(map(repr, sorted(ran - agents.keys())))
    if absent and not (isinstance(agent, Agent) and agent.name in ran):
        given = ", ".join(map(repr, agents))
        raise InvalidInput(f"Session {session_id!r} has runs of {absent}, and the check was given only {given}.")
    notes = [f"Not compared: the runs of {absent}."] * bool(absent)
    notes += [f"Not compared: what came before the erasure at event {erased}."] * bool(erased)
    players = {
        name: await _player(agents[name], stream, journal.state.user_id, options) for name in ran & agents.keys()
    }
    comparison = Comparison(stream, moments, players, journal.digest)
    report = await comparison.report(notes)
    # The log does not say whether its runs had one dict, as in an agent's own session, or a copy each.
    sharing = {
        name: replace(player, shares_invocation_state=True)
        for name, player in players.items()
        if options.get("invocation_state") is not None or agents[name].options.invocation_state is not None
    }
    if not report and sharing and comparison.wrote_invocation_state:
        notes += ["It replays only if its runs share one invocation_state, as in an agent's own session."]
        report = await Comparison(stream, moments, players | sharing, journal.digest).report(notes) or report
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


async def _player(agent: Agent, stream: Stream, user_id: str | None, options: ReplayOptions) -> Player:
    blueprint, middleware, deps = agent._blueprint, agent.options.middleware or (), options.get("deps")
    asks = any(callable(tool.requires_approval) for tool in agent.tools)
    has_hooks = middleware or blueprint.policies or blueprint.guardrails.input or blueprint.guardrails.output or asks
    if deps is None and agent.options.deps and has_hooks:
        deps = await resolved(agent.options.deps(stream.tenant, user_id))
    if (shared := options.get("invocation_state")) is None:
        shared = agent.options.invocation_state or {}
    return Player(blueprint, middleware, deps, shared, bool(has_hooks))
