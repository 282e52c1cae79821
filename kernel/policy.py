"""What a host allows an agent's calls to do. Whatever goes wrong here, the call does not simply run."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, get_args

from annalis.kernel.arguments import chosen
from annalis.kernel.callables import arity, resolved
from annalis.kernel.errors import InvalidInput
from annalis.kernel.events import PolicyAction, ToolEffect
from annalis.kernel.hooks import HookContext, ToolCallRef
from annalis.kernel.tools import Tool, validated_arguments

logger = logging.getLogger("annalis")

_STRICTNESS = ("allow", "ask", "deny")


@dataclass(frozen=True, slots=True)
class PolicyDecision:
    """The model reads the `reason` for a denial, and the approver that for an `ask`."""

    action: PolicyAction
    reason: str = ""


@dataclass(frozen=True, slots=True)
class ExecutionPolicy:
    """`decide(call, ctx)` gives `"allow"`, `"ask"`, `"deny"` or a `PolicyDecision`. Anything else denies.

    `resolve_effect(call)` gives the effect of this very call, or `None` to keep its tool's. Both may be async.
    """

    decide: Callable[[ToolCallRef, HookContext], Any] | None = None
    resolve_effect: Callable[..., Any] | None = None
    name: str = "policy"

    def __post_init__(self) -> None:
        given = [function for function in (self.decide, self.resolve_effect) if function is not None]
        if not (given and all(map(callable, given))):
            raise InvalidInput("An ExecutionPolicy needs a function as decide, as resolve_effect, or as both.")


class Ruling(NamedTuple):
    action: PolicyAction
    effect: ToolEffect
    policy: str | None = None
    reason: str = ""


async def rule_on(policies: Sequence[ExecutionPolicy], tool: Tool, call: ToolCallRef, ctx: HookContext) -> Ruling:
    """The strictest of the policies' answers. Each gets its own copy of the arguments, so none can change them."""

    def view(effect: ToolEffect) -> ToolCallRef:
        return replace(call, args=validated_arguments(tool.parse(call.args)), effect=effect)

    ruling, effects, policy = Ruling("allow", tool.effect), list[ToolEffect](), None
    try:
        for policy in policies:
            said = await _call(policy.resolve_effect, view(tool.effect), ctx) if policy.resolve_effect else None
            effects += [] if said is None else [chosen("An effect", said, ToolEffect)]
        ruling = Ruling("allow", _strictest(effects, tool.effect))
        for policy in policies:
            if policy.decide and ruling.action != "deny":
                decision = _read(await resolved(policy.decide(view(ruling.effect), ctx)))
                if _STRICTNESS.index(decision.action) > _STRICTNESS.index(ruling.action):
                    ruling = Ruling(decision.action, ruling.effect, policy.name, decision.reason[:4000])
    except Exception:
        logger.exception("A policy failed, so the call of %s is denied", tool.name)
        return Ruling("deny", ruling.effect, policy.name if policy else None, "The policy could not decide.")
    if ruling.action == "allow" and callable(tool.requires_approval):
        try:
            exempt = await _call(tool.requires_approval, view(ruling.effect).args, ctx) is False
        except Exception:
            logger.exception("requires_approval of %s failed, so the call needs approval", tool.name)
            exempt = False
        return ruling if exempt else Ruling("ask", ruling.effect, "requires_approval")
    return ruling


async def _call(function: Callable[..., Any], subject: object, ctx: HookContext) -> Any:
    return await resolved(function(*(subject, ctx)[: arity(function)]))


def _strictest(said: Sequence[ToolEffect], declared: ToolEffect) -> ToolEffect:
    if harmful := [effect for effect in said if effect not in ("read", "unknown")]:
        return harmful[0]
    if "unknown" in said:
        return "unknown" if declared == "read" else declared
    return "read" if said else declared


def _read(answer: object) -> PolicyDecision:
    if isinstance(answer, str | Mapping):
        answer = PolicyDecision(**answer) if isinstance(answer, Mapping) else PolicyDecision(answer)  # type: ignore[arg-type]
    if not (isinstance(answer, PolicyDecision) and answer.action in get_args(PolicyAction)):
        raise InvalidInput(f"decide returned {answer!r:.200}, which is not 'allow', 'ask' or 'deny'.")
    return replace(answer, reason=str(answer.reason or ""))
