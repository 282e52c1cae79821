"""The agents that a worker or a service answers for, as they are at each moment."""

import gc
import logging
import time
from collections.abc import Iterator, Mapping, Sequence, ValuesView
from contextlib import suppress
from typing import Any
from weakref import WeakSet

from annalis.agent import Agent
from annalis.kernel.errors import AgentError, InvalidInput
from annalis.registry import Registry, ambiguous
from annalis.runtime import Runtime, default_runtime

Agents = Agent | Sequence[Agent] | Mapping[str, Agent] | Registry

_COLLECT_SECONDS = 30
"""Between two collections for the same namesakes. A collection stops the process, and requests can ask for a name."""

logger = logging.getLogger("annalis")


class Roster(Mapping[str, Agent]):
    """By name, and all on one runtime. Iterating leaves an ambiguous name out, and looking it up raises."""

    def __init__(self, agents: Agents, runtime: Runtime | None = None) -> None:
        if not isinstance(runtime, Runtime | None):
            raise InvalidInput(f"runtime must be a Runtime, not {runtime!r:.80}.")
        self._kept = [] if isinstance(agents, Registry) else _listed(agents)
        self._registry = agents if isinstance(agents, Registry) else Registry(self._kept)
        self.may_serve = isinstance(agents, Registry) or bool(self._kept)
        runtimes = {agent.runtime for agent in self._registry.list() if self._registry._offers(agent)}
        if self._kept and len(runtimes | {runtime} - {None}) > 1:
            raise InvalidInput("A worker or a service, and all its agents, must have the same runtime.")
        if runtime is None and len(runtimes) > 1:
            stores = ", ".join(sorted(each.store_url for each in runtimes))
            raise InvalidInput(
                f"The registered agents have different runtimes ({stores:.500}). "
                "Choose one with runtime=, or name the agents to serve."
            )
        self.runtime = runtime or next(iter(runtimes), None) or default_runtime()
        self._strangers, self._namesakes = WeakSet[Agent](), WeakSet[Agent]()
        self._collect_at = 0.0

    def __getitem__(self, name: str) -> Agent:
        found = self._candidates(name)
        if len(found) > 1 and (
            (new := any(each not in self._namesakes for each in found)) or time.monotonic() >= self._collect_at
        ):
            del found
            gc.collect()
            self._collect_at = time.monotonic() + _COLLECT_SECONDS
            if len(found := self._candidates(name)) > 1 and new:
                self._namesakes.update(found)
                logger.warning("Runs are left waiting. %s", ambiguous(name, len(found)).message)
        if len(found) > 1:
            count = len(found)
            del found  # Or the error's traceback would keep them.
            raise ambiguous(name, count)
        if not found:
            raise KeyError(name)
        return found[0]

    def __iter__(self) -> Iterator[str]:
        return iter(self.now())

    def __len__(self) -> int:
        return len(self.now())

    def values(self) -> ValuesView[Agent]:
        return self.now().values()

    def now(self) -> dict[str, Agent]:
        found = {}
        for name in self._registry._index.names():
            with suppress(KeyError, AgentError):
                found[name] = self[name]
        return found

    def _candidates(self, name: str) -> list[Agent]:
        named = self._registry._index.get(name)
        ours = [agent for agent in named if self._kept or agent.runtime is self.runtime]
        for agent in named if len(ours) < len(named) else ():
            if agent.runtime is not self.runtime and agent not in self._strangers and self._registry._offers(agent):
                self._strangers.add(agent)
                logger.warning("%r is not served here: it has another runtime, on %s.", name, agent.runtime.store_url)
        return ours if any(map(self._registry._offers, ours)) else []


def _listed(agents: object) -> list[Agent]:
    given = list(agents.values()) if isinstance(agents, Mapping) else agents
    listed: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    if not all(isinstance(agent, Agent) for agent in listed):
        raise InvalidInput("A worker or a service takes an Agent, a list or dict of them, or a Registry.")
    if len({agent.name for agent in listed}) < len(set(listed)):
        raise InvalidInput("The agents of a worker or a service must each have a name of their own.")
    return listed
