"""Today's agent in one session of a tree, with what its caller would lend it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from annalis.kernel.callables import resolved
from annalis.kernel.effects.scope import Blueprint
from annalis.kernel.middleware import AgentMiddleware
from annalis.kernel.policy import ExecutionPolicy

DepsFunction = Callable[[str, str | None], Any]


@dataclass(frozen=True)
class Player:
    agent: Blueprint
    deps: DepsFunction | None
    invocation_state: dict[str, Any]
    shares_invocation_state: bool = False
    """Among its runs. Otherwise each call of `run` or `resume` has its own copy."""
    inherited: Sequence[ExecutionPolicy] | None = None
    """The policies of the runs above it, if those are part of the check."""
    made: dict[int, Any] = field(default_factory=dict)
    """What each `deps` function gave. A whole tree shares it."""

    @property
    def middleware(self) -> Sequence[AgentMiddleware]:
        return self.agent.chain.middleware

    @property
    def policies(self) -> list[ExecutionPolicy]:
        return [*(self.inherited or ()), *self.agent.policies]

    @cached_property
    def has_hooks(self) -> bool:
        guardrails, tools = self.agent.guardrails, self.agent.plan.tools.values()
        hooks = self.middleware or self.policies or guardrails.input or guardrails.output
        return bool(hooks) or any(callable(tool.requires_approval) for tool in tools)

    async def deps_for_hooks(self, tenant_id: str, user_id: str | None) -> Any:
        """The function is called once, and only if there is a hook to give the result to."""
        if self.deps and id(self.deps) not in self.made and self.has_hooks:
            self.made[id(self.deps)] = await resolved(self.deps(tenant_id, user_id))
        return self.made.get(id(self.deps))

    def acting(self, handoffs: Sequence[str]) -> "Player":
        """The agent that has a run after these."""
        agent = self.agent
        for name in handoffs:
            agent = agent.handing_to(name)
        return replace(self, agent=agent, deps=agent.deps or self.deps) if handoffs or agent.alias else self

    def calling(self, child: Blueprint, policies_known: bool) -> "Player":
        inherited = self.policies if policies_known else None
        return replace(self, agent=child, deps=child.deps or self.deps, inherited=inherited)
