"""An unchanged agent replays any session, and a changed one is caught where it first matters."""

import asyncio
import inspect
import json
import tempfile
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, create_model

import annalis
from annalis import (
    Agent,
    AgentError,
    AgentEvents,
    ApprovalOptions,
    ExecutionPolicy,
    Guardrail,
    Guardrails,
    Middleware,
    ModelCompletion,
    ModelError,
    ResponseFormat,
    RunSuspended,
    Runtime,
    SlidingWindowConversationManager,
    SummarizingConversationManager,
    ToolContext,
    ToolRejection,
    ToolUncertain,
    tool,
)
from annalis import middleware as mw
from annalis.testing import assert_replays, check_replay
from tests.providers.openai import chat
from tests.providers.server import serving
from tests.stage import Gate, Model, call, crashing, events, fails, recording

RAN = []
look, pay = recording("look", RAN, effect="read"), recording("pay", RAN)
gated = replace(pay, requires_approval=True)


class Verdict(BaseModel):
    n: int


def named(id, *steps, **members):
    model = Model(*steps)
    vars(model).update(id=id, **members)
    return model


def failing(times, then, error=None):
    errors = [error or ModelError("busy", True, retry_after=0)] * times
    return lambda _: errors.pop() if errors else then


def raising(name, error):
    async def run(n: int = 0) -> str:
        raise error

    return tool(run, name=name)


def guard(word):
    return [Guardrail("words", lambda text, _: word not in text)]


def policy(action):
    return ExecutionPolicy(lambda call, _: action if call.name == "pay" else "allow")


@tool
async def remember(n: int, ctx: ToolContext) -> str:
    ctx.state.set("n", n)
    return "kept"


def counting(request, ctx):
    ctx.state.set("seen", ctx.state.get("seen", 0) + 1)
    request.messages.append(annalis.ChatMessage(role="user", name="note", content=str(ctx.state.get())))


async def wrapping(request, send, ctx):
    reply = await send(request)
    return replace(reply, text=f"<{reply.text}>")


async def translating(reply, request, ctx):
    return replace(reply, text=(await ctx.ask_model(reply.text, named("test:other", "fertig"))).text)


async def judging(call, ctx):
    return (await ctx.ask_model(f"May it {call.name}?", named("test:judge", "allow"))).text


def refusing(call, ctx):
    raise ToolRejection("No.")


def doubling(by=2):
    return Middleware("args", before_tool=lambda call, _: call.args.update(n=call.args["n"] * by))


def hooked(**hooks):
    return {"middleware": [Middleware("m", **hooks)]}


def capped(limit, how=lambda: refusing(None, None)):
    async def around_tool(call, run, ctx):
        return how() if call.args.get("n", 0) > limit and not call.approved else await run()

    return hooked(around_tool=around_tool)


def broken(*_):
    raise KeyError("bug")


def holding():
    raise annalis.HitlInterrupt([])


async def broken_afterwards(subject, inner, ctx):
    await (inner(subject) if inspect.signature(inner).parameters else inner())
    broken()


async def one_call_a_run(call, run, ctx):
    ctx.invocation_state["calls"] = ctx.invocation_state.get("calls", 0) + 1
    if ctx.invocation_state["calls"] > 1:
        raise ToolRejection("One is enough.")
    await asyncio.sleep(0.01)
    return await run()


def numbering(request, ctx):
    ctx.invocation_state["step"] = step = ctx.invocation_state.get("step", 0) + 1
    request.messages.append(annalis.ChatMessage(role="user", name="note", content=f"step {step}"))


async def shortening(call, output, ctx):
    return (await ctx.ask_model(f"Shorten {output}", named("test:brief", "short"))).text


async def slowly(_):
    await asyncio.sleep(0.01)
    return "done"


def ordered(*names):
    return create_model("Fields", **dict.fromkeys(names, (int, 0)))


def emails(**where):
    return {"middleware": [mw.pii_redact("email", **{"apply_to_input": True, "apply_to_tool_results": True} | where)]}


EXCLAIM = Middleware("exclaim", after_tool=lambda call, output, _: f"{output}!")
SIGN = Middleware("sign", after_model=lambda reply, *_: replace(reply, text=reply.text + " Bye."))


async def converse(agent, turns=2, decision=True):
    """Settles whatever a run waits for."""
    runtime = agent.runtime
    for turn in range(turns):
        said = f"hello {turn} from a@example.com"
        for _ in range(6):
            try:
                await (agent.run(said, session_id="s") if said else agent.resume("s"))
            except annalis.HitlInterrupt as waiting:
                for request in waiting.requests:
                    if decision:
                        await runtime.approvals.approve(request.id, args=None if decision is True else decision)
                    else:
                        await runtime.approvals.deny(request.id)
                said = None
            except annalis.OutcomeUnknown as waiting:
                for doubt in waiting.calls:
                    await runtime.runs.reconcile(doubt.id, "done", result="it went through")
                said = None
            except annalis.UserInputRequired:
                said = "blue"
            except AgentError:
                break
            else:
                break


def agent_on(runtime, **options):
    model = Model([call("look", n=1), call("pay", n=2)], "done")
    return Agent(**{"model": model, "tools": [look, pay], "runtime": runtime, **options})


AGENTS = {
    "plain": dict,
    "parallel": lambda: {"max_parallel_tools": 3, "execution_policy": policy("ask"), "middleware": [doubling()]},
    "gated": lambda: {"tools": [look, gated]},
    "denied by policy": lambda: {"execution_policy": policy("deny")},
    "judged by a model": lambda: {"execution_policy": ExecutionPolicy(judging), "max_parallel_tools": 2},
    "bad calls": lambda: {"model": Model([call("nope"), call("pay", n="x")], "done")},
    "tool error": lambda: {"tools": [look, raising("pay", ValueError("no"))]},
    "tool rejection": lambda: {"tools": [look, raising("pay", ToolRejection("no"))]},
    "unknown outcome": lambda: {"tools": [look, raising("pay", ToolUncertain("hm"))]},
    "question": lambda: {"model": Model(call("ask_user", question="?")), "middleware": [mw.ask_user()]},
    "max_steps": lambda: {"max_steps": 1},
    "max_tool_calls": lambda: {"max_tool_calls": 1},
    "retries": lambda: {"model": Model(failing(2, "done")), "max_retries": 3},
    "model down": lambda: {"model": Model(ModelError("down", True, retry_after=0)), "max_retries": 1},
    "fallback": lambda: {"model": Model(ValueError("down")), "fallback_models": [named("test:spare")]},
    "retry middleware": lambda: {
        "model": Model(failing(3, "done")),
        "fallback_models": [named("test:spare", ModelError("busy", True))],
        "middleware": [mw.model_retry(1, initial_delay=0, on_failure="continue")],
    },
    "tool retry": lambda: {
        "tools": [look, raising("pay", ValueError("no"))],
        "middleware": [mw.tool_retry(1, initial_delay=0, retry_on=ValueError, on_failure="continue")],
    },
    "paused": lambda: {"model": Model(ModelCompletion(text="so", finish_reason="paused"), "done")},
    "structured": lambda: {
        "model": Model("prose", call("structured_response", n="x"), call("structured_response", n=1)),
        "response_format": Verdict,
    },
    "unstructured": lambda: {"model": Model("no"), "response_format": ResponseFormat(Verdict, strategy="provider")},
    "state": lambda: {
        "model": Model(call("remember", n=3), "done"),
        "tools": [remember],
        "state": {"n": 0},
        "middleware": [Middleware("count", before_model=counting)],
    },
    "initial messages": lambda: {"initial_messages": [{"role": "user", "content": "earlier"}]},
    "window": lambda: {"conversation_manager": SlidingWindowConversationManager(4)},
    "summary": lambda: {
        "conversation_manager": SummarizingConversationManager(0.5, 1, max_messages=4, model=named("test:brief"))
    },
    "summarizer": lambda: {
        "conversation_manager": SummarizingConversationManager(
            0.5, 1, max_messages=4, summarizer=lambda _: RAN.append("summary") or "In short."
        )
    },
    "rewriting": lambda: {"middleware": [Middleware("wrap", wrap_model=wrapping), SIGN, EXCLAIM, doubling()]},
    "translating": lambda: {"model": Model("done"), "middleware": [Middleware("de", after_model=translating)]},
    "routing": lambda: {"middleware": [Middleware("r", before_model=lambda r, _: replace(r, model=named("test:b")))]},
    "reflection": lambda: {"middleware": [mw.reflection(named("test:critic", "Too short."))]},
    "selector": lambda: {"middleware": [mw.llm_tool_selector_middleware(named("test:picker", "pay"), 1)]},
    "emulator": lambda: {"middleware": [mw.tool_emulator_middleware(named("test:actor")), mw.tool_cache()]},
    "refusing": lambda: {"middleware": [EXCLAIM, Middleware("no", before_tool=refusing)]},
    "call limit": lambda: {"middleware": [mw.tool_call_limit(run_limit=1)]},
    "step limit": lambda: {"middleware": [mw.model_call_limit(1)]},
    "redaction": lambda: {
        "model": Model(call("look"), "Write to b@example.com"),
        "middleware": [mw.pii_redact("email", apply_to_input=True, apply_to_tool_results=True)],
    },
    "guardrails": lambda: {"guardrails": Guardrails(guard("nothing"), guard("nothing"))},
    "input refused": lambda: {"guardrails": Guardrails(input=guard("hello 1"))},
    "output refused": lambda: {"guardrails": Guardrails(output=guard("done"))},
    "deadline_ms": lambda: {"model": Model(slowly), "budgets": annalis.TokenBudgets(deadline_ms=1)},
    "loose cap": lambda: capped(9),
    "tight cap": lambda: capped(1),
    "dry run": lambda: capped(1, lambda: "pretended"),
    "held by a hook": lambda: capped(1, holding),
    "broken around_tool": lambda: capped(1, broken),
    "broken after_tool": lambda: hooked(after_tool=broken),
    "rejection under a hook": lambda: AGENTS["tool rejection"]() | capped(9),
    "error under a hook": lambda: AGENTS["tool error"]() | capped(9),
    "quota": lambda: hooked(around_tool=one_call_a_run) | {"max_parallel_tools": 2},
    "cache": lambda: {"model": Model(call("look"), call("look"), "done"), "middleware": [mw.tool_cache()]},
    "shortening": lambda: hooked(after_tool=shortening),
    "numbering": lambda: hooked(before_model=numbering),
    "numbering, resumed": lambda: hooked(before_model=numbering) | {"tools": [look, gated]},
    "watching": lambda: hooked(after_model=lambda *_: None),
    "redacted result": lambda: emails() | {"tools": [look, raising("pay", ToolRejection("Ask c@example.com"))]},
    "format fields": lambda: {
        "model": Model("{}"),
        "response_format": ResponseFormat(ordered("a", "b"), strategy="provider"),
    },
    "tool fields": lambda: {"model": Model("done"), "tools": [replace(pay, schema=ordered("b", "a"))]},
    "budget": lambda: {"budgets": annalis.TokenBudgets(max_tokens=12)},
}


@pytest.fixture
async def memory():
    async with Runtime("memory://") as runtime:
        yield runtime


async def replays(agent, session="s", **options):
    """And nothing was written, asked or run."""
    first = agent[0] if isinstance(agent, list) else agent

    async def traces():
        asked = len(first.options.model.requests)
        return len(await events(first.runtime)), len(RAN), asked, first.state.get(), len(first.timeline)

    before = await traces()
    report = await check_replay(agent, session, **options)
    assert report, str(report)
    assert await traces() == before
    return report


@pytest.mark.parametrize("kind", AGENTS)
async def test_an_unchanged_agent_replays_and_another_prompt_does_not(memory, kind):
    await converse(agent := agent_on(memory, **AGENTS[kind]()))
    report = await replays(agent)
    assert report.requests and report.decisions
    changed = await check_replay(Agent(agent.options, system_prompt="Be terse."), "s")
    assert "[system] Be terse." in changed.divergence.diff


CHANGES = [
    ("plain", {"model": named("test:other")}, "+model: test:other"),
    ("plain", {"tools": [look, replace(pay, description="Pays.")]}, "+tool pay: Pays."),
    ("plain", {"tools": [look, replace(pay, schema=Verdict)]}, '+    "required": ['),
    ("plain", {"tools": [look]}, "-tool pay"),
    ("plain", {"tools": [look, pay, remember]}, "+tool remember"),
    ("plain", {"tools": [look, gated]}, "+approval.requested"),
    ("gated", {"tools": [look, pay]}, "-approval.requested"),
    ("plain", {"execution_policy": policy("deny")}, "Denied by policy"),
    ("denied by policy", {"execution_policy": None}, "-  action: deny"),
    ("judged by a model", {"execution_policy": policy("ask")}, "+  action: ask"),
    ("plain", {"max_steps": 1}, "+  stop_reason: max_steps"),
    ("max_steps", {"max_steps": 2}, "+step.started"),
    ("plain", {"max_tool_calls": 1}, "+run.failed"),
    ("max_tool_calls", {"max_tool_calls": None}, "-run.failed"),
    ("plain", {"middleware": [doubling()]}, '+  args: {"n"'),
    ("parallel", {"middleware": [doubling(3)]}, "3}"),
    ("plain", {"middleware": [EXCLAIM]}, "+[tool] look 1 ok!"),
    ("plain", {"middleware": [SIGN]}, "Bye."),
    ("plain", {"middleware": [mw.pii_redact("email", apply_to_input=True)]}, "+  redacted"),
    ("plain", {"middleware": [mw.reflection()]}, "+[system] Review"),
    ("reflection", {"middleware": [mw.reflection(named("test:critic"), criteria="It rhymes.")]}, "It rhymes."),
    ("reflection", {"middleware": []}, "-a request to test:critic"),
    ("rewriting", {"middleware": [doubling()]}, "-exclaim"),
    ("call limit", {"middleware": [mw.tool_call_limit(run_limit=2)]}, "-run.failed"),
    ("step limit", {"middleware": [mw.model_call_limit(2)]}, "+model: test:model"),
    ("plain", {"guardrails": Guardrails(input=guard("hello"))}, "GUARDRAIL_BLOCKED"),
    ("plain", {"guardrails": Guardrails(output=guard("done"))}, "GUARDRAIL_BLOCKED"),
    ("input refused", {"guardrails": None}, "+guardrail.admitted"),
    ("output refused", {"guardrails": None}, "-guardrail.checked"),
    ("plain", {"conversation_manager": SlidingWindowConversationManager(4)}, "-[user] hello 0"),
    ("window", {"conversation_manager": None}, "+[user] hello 0"),
    ("summary", {"conversation_manager": None}, "-model: test:brief"),
    (
        "plain",
        {"response_format": ResponseFormat(Verdict, strategy="provider")},
        "+response format structured_response",
    ),
    ("fallback", {"fallback_models": []}, "-a request to test:spare"),
    ("initial messages", {"initial_messages": []}, "-[user] earlier"),
    ("loose cap", capped(1), "+the call is rejected"),
    ("error under a hook", capped(1), "+the call is rejected"),
    ("loose cap", capped(1, lambda: "pretended"), "+middleware answers"),
    ("loose cap", capped(1, holding), "+middleware asks for approval"),
    ("loose cap", capped(1, broken), "+middleware fails"),
    ("dry run", capped(9), "+the tool runs"),
    ("tight cap", capped(9), "+the tool runs"),
    ("held by a hook", capped(9), "+the tool runs"),
    ("broken around_tool", capped(9), "+the tool runs"),
    *[("watching", hooked(**{hook: broken}), "bug") for hook in ("after_model", "after_tool")],
    *[("watching", hooked(**{hook: broken_afterwards}), "bug") for hook in ("wrap_model", "around_tool")],
    *[("watching", hooked(**{f"redact_{what}": broken}), "run.failed") for what in ("input", "output", "result")],
    ("watching", hooked(after_model=lambda reply, *_: reply.txet), "txet"),
    ("watching", hooked(after_model=lambda reply, *_: reply.text), "returned a str"),
    ("watching", hooked(after_tool=lambda call, output: output), "TypeError"),
    *[
        ("redacted result", emails(**{f"apply_to_{what}": False}), "-pii:email")
        for what in ("input", "output", "tool_results")
    ],
    ("guardrails", {"guardrails": Guardrails(input=guard("nothing"))}, "-words"),
    ("guardrails", {"guardrails": Guardrails(output=guard("nothing"))}, "-words"),
    ("format fields", {"response_format": ResponseFormat(ordered("b", "a"), strategy="provider")}, '"b": {'),
    ("tool fields", {"tools": [replace(pay, schema=ordered("a", "b"))]}, '"b": {'),
]


@pytest.mark.parametrize(("kind", "change", "shown"), CHANGES, ids=[f"{c[0]}: {c[2]}" for c in CHANGES])
async def test_a_change_that_matters_is_shown(memory, kind, change, shown):
    await converse(agent := agent_on(memory, **AGENTS[kind]()))
    report = await check_replay(Agent(agent.options, **change), "s")
    assert not report and shown in report.divergence.diff, str(report)


async def test_a_change_that_makes_no_difference_is_only_noted(memory):
    await converse(agent := agent_on(memory))
    report = await replays(Agent(agent.options, max_steps=9, execution_policy=policy("allow")))
    assert (report.requests, len(report.notes)) == (4, 2) and "differs in its limits" in str(report)


async def test_what_the_log_cannot_show_is_noted(memory):
    await converse(agent := agent_on(memory, **AGENTS["selector"](), **AGENTS["guardrails"]()))
    assert "Not compared: a request beside the conversation" in str(await replays(agent))
    assert "+[system] Other." in str(await check_replay(Agent(agent.options, system_prompt="Other."), "s"))
    await (agent := agent_on(memory, middleware=[EXCLAIM])).run("hi", session_id="t")
    assert "Not compared: what the middleware 'exclaim' makes" in str(await replays(agent, "t"))


async def test_a_hook_that_fails_on_its_own_work_is_named(memory):
    hooks = hooked(
        after_model=lambda reply, *_: replace(reply, text=reply.text and json.loads(reply.text)["say"]),
        after_tool=lambda call, output, _: len(output.split()),
    )
    await converse(agent := agent_on(memory, model=Model(call("look"), '{"say": "hi"}'), **hooks), 1)
    report = str(await replays(agent))
    assert "after_model hook of 'm' raises JSONDecodeError" in report
    assert "after_tool hook of 'm' raises AttributeError" in report


@pytest.mark.parametrize(
    ("kind", "change", "noted"),
    [
        ("redaction", emails(pattern="never"), "what 'pii:email' redacts of input"),
    ],
)
async def test_a_change_that_the_log_cannot_show_is_noted(memory, kind, change, noted):
    await converse(agent := agent_on(memory, **AGENTS[kind]()))
    assert noted in str(await replays(Agent(agent.options, **change)))


async def test_a_check_leaves_nothing_in_the_cache(memory):
    await converse(agent_on(memory, **AGENTS["cache"]()), 1)
    await replays(fresh := agent_on(memory, **AGENTS["cache"]()))
    ran = len(RAN)
    await converse(fresh, 1)
    assert len(RAN) == ran + 1


async def test_runs_of_an_agents_own_session_share_their_invocation_state(memory):
    agent = agent_on(memory, invocation_state={}, **AGENTS["numbering"]())
    for said in ("hi", "again"):
        await agent.run(said)
    today = Agent(agent.options, invocation_state=(given := {}))
    assert "share one invocation_state" in str(await replays(today, agent.session_id))
    assert not given


async def test_a_value_that_a_tool_leaves_for_a_hook_is_explained(memory):
    @tool
    async def login(ctx: ToolContext) -> None:
        ctx.invocation_state["in"] = True

    rule = ExecutionPolicy(lambda call, ctx: "allow" if call.name == "login" or ctx.invocation_state else "deny")
    model = Model(call("login"), call("pay"), "done")
    await converse(agent := agent_on(memory, model=model, tools=[login, pay], execution_policy=rule), 1)
    report = await check_replay(agent, "s")
    assert not report and "If one sets invocation_state for a hook" in str(report)
    await replays(agent, invocation_state={"in": True})


async def test_a_stop_for_deadline_ms_is_taken_from_the_log(memory):
    await converse(agent := agent_on(memory, **AGENTS["deadline_ms"]()), 1)
    assert [each.data.code for each in await events(memory, "s", types="run.failed")] == ["BUDGET_EXCEEDED"]
    await replays(agent)


async def test_a_provider_that_a_hook_calls_directly_is_not_reached(memory):
    async def ask(request, ctx):
        await provider.complete(annalis.CompleteOptions(request.messages[-1:]))

    with serving(chat.check_request) as server:
        server.will(chat.answer(content="ok"))
        provider = annalis.openai("m", base_url=server.url, api_key="k")
        await agent_on(memory, model=Model()).run("hi", session_id="plain")
        agent = agent_on(memory, model=Model(), middleware=[Middleware("ask", before_model=ask)])
        await agent.run("hi", session_id="s")
        assert "without ctx.ask_model" in str(await replays(agent))
        assert "+a request to" in str(await check_replay(agent, "plain"))
        assert len(server.requests) == 1


async def test_hooks_get_deps_and_no_callback_is_called(memory):
    heard, made = [], []
    agent = agent_on(
        memory,
        deps=lambda *whose: made.append(whose) or "ask",
        execution_policy=ExecutionPolicy(lambda _, ctx: ctx.invocation_state.get("action", ctx.deps)),
        approval=ApprovalOptions(on_approval=lambda request: heard.append(request) or True),
        events=AgentEvents(on_step=lambda *step: heard.append(step)),
    )
    await agent.run("hi", session_id="s", user_id="u")
    heard.clear()
    await replays(agent)
    assert not await check_replay(agent, "s", deps="allow")
    assert not await check_replay(agent, "s", deps="ask", invocation_state={"action": "deny"})
    assert (heard, made) == ([], [("default", "u")] * 2)


async def test_an_expired_approval_and_a_run_that_is_still_open(memory):
    agent = agent_on(memory, tools=[look, gated], approval=ApprovalOptions(expires_after=0.01, wait=5))
    await agent.run("hi", session_id="s")
    with pytest.raises(RunSuspended):
        await Agent(agent.options, approval=None).run("again", session_id="s")
    assert (await replays(agent)).requests == 3


@pytest.mark.parametrize("where", ["model", "tool"])
@pytest.mark.parametrize("what", ["steer", "append", "queue", "cancel", "deadline"])
async def test_what_happens_in_mid_run_is_taken_from_the_log(memory, where, what):
    gate = Gate()
    agent = agent_on(memory, model=Model(gate if where == "model" else call("slow"), "done"), tools=[gate.tool()])
    deadline = datetime.now(UTC) + timedelta(seconds=0.3) if what == "deadline" else None
    runs = [asyncio.create_task(agent.run("hi", session_id="s", run_id="r", deadline=deadline))]
    await gate.reached.wait()
    if what in ("steer", "queue"):
        runs.append(asyncio.create_task(agent.run("more", session_id="s", on_busy=what)))
        await asyncio.sleep(0.05)
    elif what == "append":
        await memory.sessions.append("s", [{"role": "user", "content": "aside"}])
    else:
        await (memory.runs.cancel("r") if what == "cancel" else asyncio.sleep(0))
        await asyncio.wait(runs)
    gate.opened.set()
    await asyncio.gather(*runs, return_exceptions=True)
    await agent.run("next", session_id="s")
    assert (await replays(agent)).requests >= 2


async def test_each_run_is_checked_against_the_agent_of_its_name(memory):
    first, second = agent_on(memory, name="a"), agent_on(memory, name="b", system_prompt="B")
    await first.run("hi", session_id="s")
    await memory.runs.submit("b", "hi", session_id="s")
    await second.resume("s")
    assert (await replays([first, second])).requests == 4
    assert (await replays(first)).notes == ("Not compared: the runs of 'b'.",)
    assert not await check_replay([first, Agent(second.options, system_prompt="C")], "s")
    for agents in ([first], agent_on(memory, name="c")):
        with fails("INVALID_INPUT", "has runs of"):
            await check_replay(agents, "s")


async def test_forks_and_erasures(runtime):
    await converse(agent := agent_on(runtime, tools=[look, gated]))
    cut = (await events(runtime, "s", types="tool.started"))[0].seq
    fork = await runtime.sessions.fork("s", at=cut)
    with fails("NOT_FOUND", "no request or decision"):
        await check_replay(agent, fork)
    with pytest.raises(RunSuspended):
        await agent.run("on", session_id=fork)
    assert (await replays(agent, fork)).requests == 1
    await runtime.sessions.erase("s")
    for session in ("s", fork):
        with fails("SESSION_ERASED"):
            await check_replay(agent, session)
    await converse(agent, 1)
    assert "before the erasure" in str(await replays(agent))
    with fails("NOT_FOUND", "no session"):
        await check_replay(agent, "other")


async def test_a_store_that_is_not_open_is_only_read(tmp_path):
    url, key = f"sqlite:///{tmp_path}/e.db", "ab" * 32
    with pytest.raises(AgentError):
        await check_replay(agent_on(Runtime(url)), "s")
    assert not (tmp_path / "e.db").exists()
    async with Runtime(url, encryption_key=key) as runtime:
        await converse(agent_on(runtime, tools=[look, gated]), decision={"n": 7})
    assert assert_replays(agent_on(Runtime(url, encryption_key=key), tools=[look, gated]), "s").requests == 4


def test_a_sync_test_gets_the_diff_from_a_store_or_an_export(tmp_path):
    async def record():
        async with Runtime(url) as runtime:
            await converse(agent_on(runtime, tools=[look, gated]))
            await runtime.export(file, session_id="s")

    url, file = f"sqlite:///{tmp_path}/e.db", tmp_path / "s.jsonl"
    asyncio.run(record())
    for source in (url, file, str(file)):
        assert assert_replays(agent_on(None, tools=[look, gated]), "s", source=source).requests == 4
    with pytest.raises(AssertionError, match=r"(?s)At event 5, the model request differs.*\+\[system\] \\x1b"):
        assert_replays(agent_on(None, system_prompt="\x1b[2J"), "s", source=url)


lives = st.lists(st.tuples(st.none() | st.integers(1, 7), st.sampled_from([True, False, {"n": 9}])), max_size=3)


@settings(max_examples=60)
@example(["reflection", "retry middleware"], [])
@given(st.lists(st.sampled_from(sorted(AGENTS)), min_size=1, max_size=3), lives)
async def test_any_mix_of_features_and_crashes_replays(kinds, lives):
    options = {}
    for more in (AGENTS[kind]() for kind in dict.fromkeys(kinds)):
        options |= more | {"middleware": [*options.get("middleware", ()), *more.get("middleware", ())]}
    with tempfile.TemporaryDirectory() as folder:
        async with Runtime(url := f"sqlite:///{folder}/e.db") as reader:
            for commits, decision in [*lives, (None, True)]:
                async with crashing(url, commits) as runtime:
                    with suppress(AgentError, RunSuspended):
                        await agent_on(runtime, **options).resume("s")
                    with suppress(RunSuspended):
                        await converse(agent_on(runtime, **options), 1, decision)
            await replays(agent_on(reader, **options))
            if await events(reader, types="model.requested"):
                assert not await check_replay(agent_on(reader, **options, system_prompt="Other."), "s")
