"""Finding agents, teams and workflows by name. A registry keeps none of them alive."""

import gc
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from threading import RLock
from typing import TYPE_CHECKING, Literal
from weakref import WeakSet, ref

from annalis.kernel.arguments import chosen
from annalis.kernel.errors import AgentError, ErrorCode, InvalidInput

if TYPE_CHECKING:
    from annalis.agent import Agent

Kind = Literal["agent", "team", "workflow"]
_Agents = list["Agent"]


@dataclass(frozen=True, slots=True)
class RegistryEntry:
    name: str
    kind: Kind
    description: str
    tools: Sequence[str]
    """A team's are its members and its leader, and a workflow's are its steps."""
    ambiguous: bool
    served: bool
    """Whether a worker or a service on its runtime takes it from this registry."""


class _Index:
    """Open agents by name. The collector may call back in the middle of any method, so it only leaves a note."""

    def __init__(self) -> None:
        self._lock = RLock()
        self._refs: dict[str, dict[ref[Agent], None]] = {}
        self._dead: deque[tuple[str, ref[Agent]]] = deque()

    def add(self, name: str, agent: "Agent") -> None:
        dead = self._dead
        with self._lock:
            while dead:
                self.discard(*dead.popleft())
            self._refs.setdefault(name, {})[ref(agent, lambda gone: dead.append((name, gone)))] = None

    def discard(self, name: str, agent: "ref[Agent]") -> None:
        with self._lock:
            self._refs.get(name, {}).pop(agent, None)
            if not self._refs.get(name):
                self._refs.pop(name, None)

    def names(self) -> list[str]:
        with self._lock:
            return list(self._refs)

    def get(self, name: str) -> _Agents:
        with self._lock:
            return [agent for each in list(self._refs.get(name, ())) if (agent := each()) and not agent.closed]


_handing_to = _Index()
"""Agents, by the names of their late handoff targets, which may not exist yet."""


class Registry:
    """Safe in any thread. An entry goes when its agent is removed, closed or no longer referred to."""

    def __init__(self, agents: "Iterable[Agent]" = ()) -> None:
        self._index, self._added = _Index(), WeakSet["Agent"]()
        for agent in agents:
            self.add(agent)

    def add(self, agent: "Agent") -> None:
        """An agent that is added by hand is served even if it is part of another. Keep a reference to it."""
        from annalis.agent import Agent

        if not isinstance(agent, Agent):
            raise InvalidInput(f"A registry takes agents, teams and workflows, not {agent!r:.80}.")
        agent._refuse_if_closed()
        self._added.add(agent)
        self._index.add(agent.name, agent)

    def remove(self, agent: "Agent | str") -> None:
        """By name only if that is not ambiguous. The agent stays open, and its runs go on."""
        found = self.get(agent) if isinstance(agent, str) else agent
        if found not in self._index.get(getattr(found, "name", "")):
            raise AgentError(ErrorCode.NOT_FOUND, f"{agent!r:.80} is not in the registry.")
        self._index.discard(found.name, ref(found))
        self._added.discard(found)

    def get(self, name: str) -> "Agent":
        """Raise `NOT_FOUND`, or `CONFLICT` if several have the name."""
        if not isinstance(name, str):
            raise InvalidInput(f"A name is a string, not {name!r:.80}.")
        self._collect_if_shared([name])
        if len(found := self._index.get(name)) > 1:
            raise ambiguous(name, len(found))
        if not found:
            raise AgentError(ErrorCode.NOT_FOUND, f"No agent, team or workflow is registered as {name!r:.80}.")
        return found[0]

    def list(self, kind: Kind | None = None) -> _Agents:
        """By name, with all that share one."""
        kind = None if kind is None else chosen("kind", kind, Kind)
        self._collect_if_shared(names := sorted(self._index.names()))
        return [agent for name in names for agent in self._index.get(name) if kind is None or _kind_of(agent) == kind]

    def describe(self, kind: Kind | None = None) -> Sequence[RegistryEntry]:
        """`list`, as plain data."""
        entries = []
        for agent in self.list(kind):
            namesakes, tools = self._index.get(agent.name), [tool.name for tool in agent.tools]
            served = self._offers(agent) and not any(
                other is not agent and other.runtime is agent.runtime for other in namesakes
            )
            entries.append(
                RegistryEntry(agent.name, _kind_of(agent), agent.description, tools, len(namesakes) > 1, served)
            )
        return entries

    def _offers(self, agent: "Agent") -> bool:
        """Called directly, a part of another agent would escape that one's policies."""
        return agent in self._added or not (agent._is_part or _handing_to.get(agent.name))

    def _collect_if_shared(self, names: Iterable[str]) -> None:
        """A namesake may be garbage that only a reference cycle keeps."""
        if any(len(self._index.get(name)) > 1 for name in names):
            gc.collect()


registry = Registry()
"""The process's. Named agents, teams and workflows join it as they are made."""


def enrol(agent: "Agent") -> None:
    options = agent.options
    for name, target in options.handoff.targets.items() if options.handoff else ():
        if callable(target.agent):
            _handing_to.add(name, agent)
        else:
            target.agent._is_part = True
    if options.register and options.name != type(options).name:
        registry._index.add(agent.name, agent)


def ambiguous(name: str, count: int) -> AgentError:
    advice = "Rename, close or remove all but one, or make the others with register=False."
    return AgentError(ErrorCode.CONFLICT, f"The name {name!r} is ambiguous: {count} agents have it. {advice}")


def _kind_of(agent: "Agent") -> Kind:
    from annalis.teams import Team
    from annalis.workflows import Workflow

    return "team" if isinstance(agent, Team) else "workflow" if isinstance(agent, Workflow) else "agent"
