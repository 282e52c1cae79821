"""Handing a run to another agent, which goes on with its transcript and its state."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, create_model

from annalis.kernel.arguments import counted
from annalis.kernel.callables import call_function
from annalis.kernel.effects.scope import Blueprint
from annalis.kernel.errors import InvalidInput
from annalis.kernel.ids import checked_id
from annalis.kernel.tools import Tool, ToolContext

if TYPE_CHECKING:
    from annalis.agent import Agent

TRANSFER = "transfer_to_agent"


@dataclass(frozen=True, slots=True)
class HandoffTarget:
    agent: "Agent | Callable[[], Agent]"
    """Or a function that gives it, with `name`, for agents that name each other."""
    description: str | None = None
    """By default, the agent's."""
    on_handoff: Callable[[str, ToolContext], Any] | None = None
    """Takes the model's reason, just before the run is handed over. After a crash it may be called again."""
    name: str | None = None

    def blueprint(self) -> Blueprint:
        agent: Any = self.agent() if callable(self.agent) else self.agent
        found = getattr(agent, "_blueprint", None)
        if not isinstance(found, Blueprint) or found.plan.program or found.alias or self.name not in (None, agent.name):
            raise InvalidInput(f"{agent!r:.80} cannot take this handoff: it must be an agent, of the target's name.")
        return found


class Handoff:
    """Gives an agent the tool `transfer_to_agent`."""

    def __init__(self, targets: "Sequence[Agent | HandoffTarget]", max_handoffs: int = 5) -> None:
        if not (isinstance(targets, list | tuple) and targets):
            raise InvalidInput("A handoff needs a list of targets.")
        self.max_handoffs, self.targets = counted("max_handoffs", max_handoffs, 1), dict[str, HandoffTarget]()
        for each in targets:
            target = each if isinstance(each, HandoffTarget) else HandoffTarget(each)
            name = (
                checked_id("A late target's name", target.name)
                if callable(target.agent)
                else target.blueprint().plan.name
            )
            if self.targets.setdefault(name, target) is not target or sum(other is each for other in targets) > 1:
                raise InvalidInput(f"Two targets of a handoff are named {name!r}.")

    def tool(self) -> Tool:
        async def transfer(args: Any, ctx: ToolContext) -> str:
            (target := self.targets[args.agent]).blueprint()
            if target.on_handoff:
                await call_function(target.on_handoff, args.reason, ctx)
            return f"Transferred to {args.agent}, who goes on from here."

        names: Any = Literal
        schema = create_model(
            "Transfer",
            agent=(names[tuple(self.targets)], ...),
            reason=(str, Field("", description="Why, in a sentence.")),
        )
        listed = (
            f"- {name}: {each.description or getattr(each.agent, 'description', '')}".rstrip(": ")
            for name, each in self.targets.items()
        )
        description = "\n".join(["Hand the conversation to another agent, who then answers in your place:", *listed])
        return Tool(TRANSFER, description, schema, transfer, effect="read", kind="transfer")
