"""What comes before a call may start, and before a model may read an input."""

import asyncio

from annalis.kernel import events as ev
from annalis.kernel.core.state import Call
from annalis.kernel.core.terms import ScreenCall
from annalis.kernel.effects.consulting import hook_context
from annalis.kernel.effects.scope import Outcome, Scope, as_agent_error
from annalis.kernel.errors import AgentError, ErrorCode, HitlInterrupt, ToolRejection
from annalis.kernel.guardrails import Redaction, enforce
from annalis.kernel.hooks import ToolCallRef
from annalis.kernel.log.record import Prepared, prepare
from annalis.kernel.messages import MessageContent, text_of
from annalis.kernel.policy import Ruling, rule_on
from annalis.kernel.values import as_text, copied

_ORPHANED = "This run is bound by the policy of the run that started it. Resume that one."


async def screen(scope: Scope, effect: ScreenCall) -> Outcome:
    """Pass a call through the `before_tool` hooks, and then, with the arguments that they leave, the policies."""
    call, events = effect.call, list[ev.EventData | Prepared]()
    tool, ref, ctx = scope.agent.plan.tools[call.name], reference(scope, call), hook_context(scope)
    try:
        await scope.ready()
        if effect.hooks:
            ask = False
            try:
                await scope.agent.chain.before_tool(ref, ctx)
            except ToolRejection as rejection:
                return Outcome([await rejected(scope, ref, rejection)])
            except HitlInterrupt:
                ask = True
            args = None if ref.args == call.args else ref.args or {}
            events.append(
                screened := prepare(ev.ToolScreened(call_id=call.id, ask=ask, args=args), "The edited arguments")
            )
            ref.args = call.args if args is None else vars(screened.data)["args"]
            try:
                tool.parse(ref.args)
            except AgentError:
                return Outcome(events)
        if effect.policies:
            ruling = await rule_on(scope.policies, tool, ref, ctx)
            if scope.run.inherits and not scope.caller.policies:
                ruling = Ruling("deny", ruling.effect, "inherited", _ORPHANED)
            digest = scope.recorder.digest([call.name, ref.args])
            events.append(ev.PolicyDecided(call_id=call.id, tool=call.name, digest=digest, **ruling._asdict()))
        return Outcome(events)
    except (Exception, asyncio.CancelledError) as error:
        if scope.recorder.stopping:
            return Outcome()
        return Outcome((), as_agent_error(error, ErrorCode.TOOL_EXECUTION, f"Middleware before {call.name}"))


async def check_input(scope: Scope) -> Outcome:
    """Input that came without the agent, by `steer` or `submit`, meets its redactors only here, once it is stored."""
    verdicts, passed, ctx, failure = list[ev.EventData](), list[MessageContent](), hook_context(scope), None
    redaction = Redaction(scope.agent.chain.input_redactors, "input", verdicts.append)
    try:
        for message in scope.run.unchecked:
            content = redaction.content(message.content)
            await enforce(scope.agent.guardrails.input, "input", text_of(content), ctx, verdicts.append)
            passed.append(content)
    except (Exception, asyncio.CancelledError) as error:
        failure = None if scope.recorder.stopping else as_agent_error(error, ErrorCode.GUARDRAIL_BLOCKED, "A guardrail")
    changed = any(new != old.content for new, old in zip(passed, scope.run.unchecked, strict=False))
    verdicts += [ev.InputAdmitted(count=len(passed), redacted=passed if changed else [])] if passed else []
    return Outcome(verdicts, failure)


def reference(scope: Scope, call: Call) -> ToolCallRef:
    effect = call.ruling.effect if call.ruling else scope.agent.plan.tools[call.name].effect
    return ToolCallRef(call.name, copied(call.args), call.id, bool(call.approval and call.approval.approved), effect)


async def rejected(scope: Scope, ref: ToolCallRef, rejection: ToolRejection, by_hook: bool = True) -> Prepared:
    feedback = as_text(await scope.agent.chain.after_tool(ref, rejection.feedback, hook_context(scope)))
    return prepare(ev.ToolFailed(call_id=ref.id, reason="rejected", tool=ref.name, by_hook=by_hook, message=feedback))
