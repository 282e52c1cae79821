"""What a harness gives to whatever drives it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from annalis.agent import Agent
from annalis.kernel.callables import resolved
from annalis.kernel.errors import InvalidInput
from annalis.kernel.hooks import HookContext, ModelRequest
from annalis.kernel.ids import checked_id
from annalis.kernel.messages import ChatMessage
from annalis.kernel.middleware import AgentMiddleware, Chain, Middleware
from annalis.kernel.models import ModelProvider
from annalis.kernel.tools import Tool

MAIN_ROLE = "main"
RESERVED = "harness."
"""The start of the names of a harness's own tools."""


@dataclass(frozen=True)
class Ability:
    """Things that belong together, and that a definition takes or leaves as one."""

    name: str
    tools: Sequence[Tool] = ()
    agents: Sequence[Agent] = ()
    """Each becomes a tool of its name, which runs it as a child."""
    context: str | Callable[[HookContext], Any] | None = None
    """Text that follows the system prompt, or a function that gives it for each request."""
    middleware: Sequence[AgentMiddleware] = ()
    resources: Mapping[str, Callable[[], Any]] = field(default_factory=dict)
    """Functions that give context managers. What those yield is in `ctx.invocation_state["resources"]`."""

    def __post_init__(self) -> None:
        what = f"The ability {checked_id('The name of an ability', self.name)!r}"
        for name, kind in (("tools", Tool), ("agents", Agent), ("middleware", object)):
            check_list(f"{what}: {name}", getattr(self, name), kind)
        if not (isinstance(self.context, str | None) or callable(self.context)):
            raise InvalidInput(f"{what}: context must be text, or a function that gives it.")
        if not (isinstance(self.resources, Mapping) and all(map(callable, self.resources.values()))):
            raise InvalidInput(f"{what}: resources must map names to functions that give context managers.")

    def claims(self) -> list[tuple[str, str]]:
        """The kind and name of all that it brings."""
        chain = Chain(self.middleware)
        return [
            *(("tool", each.name) for each in [*self.tools, *chain.lists("tools")]),
            *(("tool", each.name) for each in self.agents),
            *(("middleware", name) for name in dict.fromkeys(chain.names)),
            *(("resource", name) for name in self.resources),
        ]


@dataclass(frozen=True)
class HarnessDefinition:
    """`name` is the one that its runs are under. `instructions` and `models` are defaults for an agent's options."""

    name: str
    abilities: Sequence[Ability] = ()
    instructions: str | None = None
    models: Mapping[str, ModelProvider | str] = field(default_factory=dict)
    """By role. The default role is `main`."""

    def __post_init__(self) -> None:
        checked_id("A definition's name", self.name)
        check_list("abilities", self.abilities, Ability)
        if not (isinstance(self.instructions, str | None) and isinstance(self.models, Mapping)):
            raise InvalidInput("instructions must be text, and models a mapping of roles to models.")
        self.refuse_clashes()

    def refuse_clashes(self, driver_tools: Iterable[str] = ()) -> None:
        owners = {("tool", name): "the driver" for name in driver_tools}
        for ability in self.abilities:
            owner = f"the ability {ability.name!r}"
            for kind, name in [("ability", ability.name), *ability.claims()]:
                if (kind, name) in owners:
                    raise InvalidInput(f"The {kind} {name!r} comes twice: from {owners[kind, name]} and from {owner}.")
                owners[kind, name] = owner
        for (kind, name), owner in owners.items():
            if kind == "tool" and name.startswith(RESERVED):
                raise InvalidInput(f"The tool {name!r}, of {owner}, starts with {RESERVED!r}, which is reserved.")

    def middleware(self) -> list[AgentMiddleware]:
        """That of its abilities, behind one that adds their context."""
        sources = [ability for ability in self.abilities if ability.context]

        async def add_context(request: ModelRequest, ctx: HookContext) -> None:
            prompt = [request.messages.pop(0).text] if request.messages and request.messages[0].role == "system" else []
            for each in sources:
                text = await resolved(each.context(ctx)) if callable(each.context) else each.context
                if not isinstance(text, str | None):
                    raise InvalidInput(f"The context of {each.name!r} gave a {type(text).__name__}, and not text.")
                prompt += [text] if text else []
            if prompt:
                request.messages.insert(0, ChatMessage(role="system", content="\n\n".join(prompt)))

        context = [Middleware("ability_context", before_model=add_context)] if sources else []
        return [*context, *(each for ability in self.abilities for each in ability.middleware)]


def check_list(name: str, value: object, kind: type) -> None:
    if not isinstance(value, list | tuple):
        raise InvalidInput(f"{name} must be a list, not a {type(value).__name__}.")
    for each in value:
        if not isinstance(each, kind):
            raise InvalidInput(f"{name} holds {each!r:.80}, which is no {kind.__name__}.")
