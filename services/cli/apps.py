"""`APP`: the user's agents, given as `module[:attribute]` or `file.py[:attribute]`."""

import atexit
import gc
import importlib
import importlib.util
import sys
import traceback
from collections import Counter
from collections.abc import Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from annalis import Agent, AgentError, ErrorCode, InvalidInput, Registry, registry
from annalis.roster import Roster
from annalis.services.cli.output import Exit
from annalis.services.cli.target import Target

_LOADED: list[ModuleType] = []
"""A registry keeps no agent alive, and a file whose name a module already has is not in `sys.modules`."""


@dataclass(frozen=True)
class UserApp:
    spec: str
    source: Mapping[str, Agent] | Registry
    target: Target

    @classmethod
    def load(cls, spec: str, target: Target) -> Self:
        target.export()
        if spec and ":" not in spec and (spec.endswith(".py") or not spec.startswith(".")):
            _import(spec)
            if not registry.list():
                raise InvalidInput(f"{spec} registers no agent. Give one a name, or write APP as {spec}:attribute.")
            return cls(spec, registry, target)
        if isinstance(found := imported(spec), Registry):
            return cls(spec, found, target)
        if not isinstance(found, Mapping):
            listed = found if isinstance(found, list | tuple) else [found]
            found = {getattr(agent, "name", ""): agent for agent in listed}
            if len(found) < len(listed):
                raise InvalidInput(f"{spec} must list agents, each with a name of its own.")
        if not (found and all(isinstance(agent, Agent) for agent in found.values())):
            raise InvalidInput(f"{spec} is not an Agent, nor a list, dict or Registry of them.")
        return cls(spec, {str(key): agent for key, agent in found.items()}, target)

    @property
    def agents(self) -> Mapping[str, Agent]:
        """Of a registry: those with a name of their own."""
        if not isinstance(self.source, Registry):
            return self.source
        listed = self.source.list()
        counts = Counter(agent.name for agent in listed)
        return {agent.name: agent for agent in listed if counts[agent.name] == 1}

    def named(self, name: str | None) -> Agent:
        """The agent with that key or name. Without one, the only agent, or the only one that is not part of another."""
        if isinstance(self.source, Registry):
            return self._registered(self.source, name)
        if name is not None and name in self.agents:
            return self.agents[name]
        if len(found := [agent for agent in self.agents.values() if name in (None, agent.name)]) == 1:
            return found[0]
        problem = "several agents that would do" if found else f"no agent {name!r}"
        raise InvalidInput(f"{self.spec} has {problem}. Choose with --agent from: {', '.join(self.agents)}.")

    def _registered(self, source: Registry, name: str | None) -> Agent:
        offered = {agent.name for agent in source.list() if source._offers(agent)}
        choices = f"Choose with --agent from: {', '.join(dict.fromkeys(agent.name for agent in source.list()))}."
        if name is None and len(offered) != 1:
            raise InvalidInput(
                f"{self.spec} has {'several agents' if offered else 'no agent'} that would do. {choices}"
            )
        try:
            return source.get(offered.pop() if name is None else name)
        except AgentError as error:
            raise InvalidInput(
                f"{error.message} {choices}" if error.code == ErrorCode.NOT_FOUND else error.message
            ) from None

    def served(self) -> Roster:
        """A `--store` that they would ignore is refused."""
        if agent := next(iter((roster := Roster(self.source)).values()), None):
            self.target_of(agent)
        return roster

    def option_for(self, agent: Agent) -> str | None:
        """The `--agent` that `resume` needs, if the name in the log does not tell the agents apart."""
        namesakes = {other: key for key, other in self.agents.items() if other.name == agent.name}
        return namesakes[agent] if len(namesakes) > 1 else None

    async def to_resume(self, session: str, name: str | None) -> Agent:
        """The agent of the run that is next in the session, or else of its last run, unless `name` says otherwise."""
        agents = (list(self.agents.values()) if name is None else []) or [self.named(name)]
        for target in dict.fromkeys(map(self.target_of, agents)):
            await target.require_store()
        if name is None:
            for runtime in dict.fromkeys(agent.runtime for agent in agents):
                if runs := await runtime.runs.list(session, tenant_id=self.target.tenant_id):
                    unfinished = [run for run in runs if run.status in ("queued", "running", "suspended")]
                    return self.named((unfinished[-1] if unfinished else runs[0]).agent)
        return agents[0]

    def target_of(self, agent: Agent) -> Target:
        """What other commands need to reach the agent's store. A `--store` that the agent would ignore is refused."""
        if agent.options.runtime is None:
            return self.target
        url = agent.runtime.store_url
        if self.target.store is not None and url != self.target.runtime().store_url:
            raise InvalidInput(f"The agent {agent.name!r} has its own runtime, on {url}, and would ignore --store.")
        return replace(self.target, store=url)


def imported(spec: str) -> Any:
    source, _, attribute = spec.rpartition(":")
    if not (source and attribute) or (source.startswith(".") and not source.endswith(".py")):
        raise InvalidInput(f"APP must be module:attribute or file.py:attribute, not {spec!r}.")
    if (found := getattr(module := _import(source), attribute, None)) is None:
        agents = ", ".join(name for name, value in vars(module).items() if isinstance(value, Agent))
        raise InvalidInput(f"{source} has no attribute {attribute!r}." + f" Its agents are: {agents}." * bool(agents))
    return found


def _import(source: str) -> ModuleType:
    sys.path.insert(0, str(Path.cwd()))
    atexit.register(gc.unfreeze)  # Or the files that the app leaves open would never be flushed.
    try:
        with redirect_stdout(sys.stderr):
            return _import_file(Path(source).absolute()) if source.endswith(".py") else importlib.import_module(source)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(f"{error.name}."):
            raise InvalidInput(f"There is no module {source!r}, here or installed.") from None
        if source.endswith(".py") and not Path(source).is_file():
            raise InvalidInput(f"There is no file {source}.") from None
        traceback.print_exc()  # The fault is in the user's code, so the place helps.
        raise SystemExit(Exit.FAILED) from None


def _import_file(path: Path) -> ModuleType:
    sys.path.insert(0, str(path.parent))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    _LOADED.append(module)
    sys.modules.setdefault(path.stem, module)
    spec.loader.exec_module(module)
    return module
