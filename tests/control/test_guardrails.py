import asyncio
import re

import pytest
from pydantic import BaseModel

from annalis import (
    Agent,
    Guardrail,
    GuardrailError,
    GuardrailResult,
    Guardrails,
    ModelCompletion,
    PublicPart,
    Runtime,
    TextBlock,
    ToolResult,
    ask_user,
    collect_stream,
    pii_redact,
    provider_strategy,
    reflection,
    tool,
)
from tests.stage import Gate, Model, call, crashing, events, fails, said, sql

NO_SECRETS = Guardrail("no_secrets", lambda text, ctx: GuardrailResult("SECRET" not in text, "It holds one."))
MAIL = "ann.o'neil+x@mail.example.org"


class Answer(BaseModel):
    text: str


async def verdicts(runtime):
    return [(e.data.name, e.data.stage, e.data.passed) for e in await events(runtime, types="guardrail.checked")]


def stored(store_path):
    return b"".join(state for (state,) in sql(store_path, "SELECT state FROM stored_events")).decode()


async def test_a_refused_input_reaches_no_model_in_this_run_or_the_next(runtime):
    model, checks = Model(), [Guardrail("short", lambda text, _: {"pass": len(text) < 99}), NO_SECRETS]
    agent = Agent(model=model, guardrails=Guardrails(input=checks), runtime=runtime)
    with pytest.raises(GuardrailError, match=r"did not pass 'no_secrets'\. It holds one"):
        await agent.run("a SECRET", session_id="s")
    await agent.run("hello", session_id="s")
    assert [[message.text for message in request[1:]] for request in model.requests] == [["hello"]]
    assert [passed for *_, passed in await verdicts(runtime)] == [True, False, True, True]


async def test_steered_queued_and_resumed_input_is_guarded_too(store_url, runtime):
    gate = Gate()
    model, guardrails = Model(gate), Guardrails(input=[NO_SECRETS])
    agent = Agent(model=model, guardrails=guardrails, runtime=runtime)
    runs = [asyncio.create_task(agent.run("fine", run_id="r"))]
    await gate.reached.wait()
    runs.append(asyncio.create_task(agent.run("queued SECRET")))
    await runtime.runs.steer("r", "steered SECRET")
    gate.opened.set()
    async with crashing(store_url, on="guardrail.checked") as doomed:
        await Agent(agent.options, runtime=doomed).run("SECRET", session_id="t")
    for run in (*runs, agent.resume("t")):
        with fails("GUARDRAIL_BLOCKED"):
            await run
    assert len(model.requests) == 1 and "SECRET" not in str(agent.messages)


@pytest.mark.parametrize("validate", [lambda *_: None, lambda *_: "ok", lambda *_: 1, lambda *_: 1 / 0])
async def test_a_guardrail_that_gives_no_verdict_fails(runtime, validate):
    with fails("GUARDRAIL_BLOCKED", "could not decide"):
        await Agent(model=Model(), guardrails=Guardrails(output=[Guardrail("g", validate)]), runtime=runtime).run("x")


async def leak(options):
    options.on_thinking("SECRET")
    options.on_token("a SECRET")
    await asyncio.sleep(0.15)
    return "a SECRET"


@pytest.mark.parametrize(
    "reply",
    [
        leak,
        ModelCompletion(text="SECRET", tool_calls=[call("nothing")]),
        ModelCompletion(text="ok", public=[PublicPart("SECRET", "reasoning_summary"), PublicPart("ok")]),
        call("structured_response", text="SECRET"),
        call("ask_user", question="SECRET?"),
    ],
)
async def test_refused_output_is_neither_shown_nor_stored_and_is_billed(runtime, store_path, reply):
    options = {"response_format": Answer, "middleware": [ask_user()], "guardrails": Guardrails(output=[NO_SECRETS])}
    shown = []
    with fails("GUARDRAIL_BLOCKED"):
        async for event in Agent(model=Model(reply), runtime=runtime, **options).stream(
            "x", public_message_events=True
        ):
            shown.append(event)
    assert "SECRET" not in str(shown) + stored(store_path)
    assert (await verdicts(runtime), (await runtime.costs.usage()).attempts) == ([("no_secrets", "output", False)], 1)


async def test_passed_output_is_streamed_without_its_thinking_and_running_out_of_steps_quotes_no_result(runtime):
    def reply(options):
        options.on_thinking("SECRET")
        options.on_token("Looking.")
        return ModelCompletion(text="Looking.", thinking="SECRET", tool_calls=[call("look")])

    options = {"tools": [tool(lambda: "SECRET", name="look")], "guardrails": Guardrails(output=[NO_SECRETS])}
    collected = await collect_stream(Agent(model=Model(reply), max_steps=1, runtime=runtime, **options).stream("x"))
    assert [event.delta for event in collected["events"] if hasattr(event, "delta")] == ["Looking."]
    assert collected["result"].text == "Completed 1 tool call(s)."


@pytest.mark.parametrize(
    ("kind", "strategy", "text", "expected"),
    [
        ("email", "redact", f"<{MAIL}>, zoë@bücher.de.", "<[REDACTED_EMAIL]>, [REDACTED_EMAIL]."),
        ("email", "redact", "@ann at 3@5.00 " + "a" * 200_000, None),
        ("credit_card", "mask", "4111 1111 1111 1111", "**** **** **** 1111"),
        (
            "credit_card",
            "redact",
            "order 7 4111-1111-1111-1111 123, 378282246310005",
            "order 7 [REDACTED_CREDIT_CARD] 123, [REDACTED_CREDIT_CARD]",
        ),
        ("credit_card", "redact", "4111 1111 1111 1112 and 2027-01-04", None),
        (
            "ip",
            "redact",
            "From 10.0.0.1:80, 192.168.0.255. Or 2001:db8::1.",
            "From [REDACTED_IP]:80, [REDACTED_IP]. Or [REDACTED_IP].",
        ),
        ("ip", "redact", "v1.2.3.4.5, 999.1.1.1, 12:30:45, std::abs, x[::2]", None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_personal_data(kind, strategy, text, expected):
    assert pii_redact(kind, strategy).redact_output(text) == (expected or text)


def test_a_hash_is_stable_only_under_one_key():
    hashes = [pii_redact("email", "hash", key=key).redact_output(MAIL) for key in (b"k", b"k", None, None)]
    assert hashes[0] == hashes[1] and len(set(hashes)) == 3


async def test_personal_data_is_redacted_before_it_is_stored(runtime, store_path):
    tools = [
        tool(lambda: {"to": [MAIL]}, name="data"),
        tool(lambda: ToolResult([TextBlock(text=MAIL)], MAIL), name="rich"),
    ]
    model = Model(
        ModelCompletion(text=MAIL, tool_calls=[call("data"), call("rich")]), call("structured_response", text=MAIL)
    )
    everywhere = pii_redact("email", apply_to_input=True, apply_to_tool_results=True)
    agent = Agent(model=model, tools=tools, middleware=[everywhere], response_format=Answer, runtime=runtime)
    assert (await agent.run(f"I am {MAIL}")).structured_response.text == "[REDACTED_EMAIL]"
    assert "example.org" not in stored(store_path) + str(agent.timeline)
    assert [stage for _, stage, _ in await verdicts(runtime)] == ["input", "output", "result", "result", "output"]
    with fails("GUARDRAIL_BLOCKED", "personal data"):
        await Agent(model=model, middleware=[pii_redact("email", "block", apply_to_input=True)], runtime=runtime).run(
            MAIL
        )
    assert "example.org" not in stored(store_path) and (await verdicts(runtime))[-1] == ("pii:email", "input", False)


async def test_the_runtime_redacts_input_that_passes_no_agent(store_url, store_path):
    async with Runtime(store_url, redact=[pii_redact("email"), str.upper]) as runtime:
        gate = Gate()
        run = asyncio.create_task(Agent(model=Model(gate), runtime=runtime).run(MAIL, session_id="s", run_id="r"))
        await gate.reached.wait()
        await runtime.runs.steer("r", [TextBlock(text=MAIL)])
        await runtime.sessions.append("s", [{"role": "user", "content": f"to {MAIL}"}])
        gate.opened.set()
        await run
        assert [text for role, text in await said(runtime, "s") if role == "user"][1:] == [
            "[REDACTED_EMAIL]",
            "TO [REDACTED_EMAIL]",
        ]
    assert "example.org" not in stored(store_path).lower()


async def test_an_agent_redacts_a_block_of_unknown_type_in_its_input(runtime, store_path):
    agent = Agent(model=Model("ok"), middleware=[pii_redact("email", apply_to_input=True)], runtime=runtime)
    result = await agent.run([{"type": "non_standard", "value": {"from": {MAIL}}}])
    assert result.messages[-2].content[0].value == {"from": ["[REDACTED_EMAIL]"]}
    assert "example.org" not in stored(store_path)


async def test_the_calls_in_appended_messages_are_redacted_like_their_text(store_url, store_path):
    calls = [
        {"type": "tool_call", "id": "a", "name": "mail", "args": {"to": {MAIL}, "copies": 2}},
        {"type": "tool_call", "id": "b", "name": "mail", "malformed": f'{{"to": "{MAIL}'},
    ]
    history = [
        {"role": "user", "name": MAIL, "content": [{"type": "non_standard", "value": {"from": MAIL}}]},
        {"role": "assistant", "content": [{"type": "reasoning", "text": MAIL}, *calls]},
        *({"role": "tool", "tool_call_id": id_, "content": "Sent"} for id_ in "ab"),
    ]
    async with Runtime(store_url, redact=pii_redact("email")) as runtime:
        for _ in range(2):
            await runtime.sessions.append("s", history, request_id="once")
        _, asked, _, _ = await runtime.sessions.messages("s")
    assert asked.tool_calls[0].args == {"to": ["[REDACTED_EMAIL]"], "copies": 2}
    assert "example.org" not in stored(store_path)
    async with Runtime(store_url, redact=pii_redact("email", "block")) as runtime:
        with fails("GUARDRAIL_BLOCKED"):
            await runtime.sessions.append("t", [{"role": "assistant", "content": calls}, *history[2:]])


async def test_a_review_of_the_draft_leaves_no_copy_of_it(runtime, store_path):
    middleware = [pii_redact("email"), reflection(Model(f"Leave out {MAIL}."))]
    await Agent(model=Model(MAIL), middleware=middleware, runtime=runtime).run("x")
    assert "example.org" not in stored(store_path)


async def test_json_escapes_hide_nothing(runtime):
    model, format = Model(r'{"text": "To:\nbob@ex\u00e4mple.com"}'), provider_strategy(Answer)
    agent = Agent(model=model, response_format=format, middleware=[pii_redact("email")], runtime=runtime)
    assert (await agent.run("x")).structured_response.text == "To:\n[REDACTED_EMAIL]"
    no_bob = Guardrails(output=[Guardrail("no_bob", lambda text, _: not re.search(r"\bbob@exä", text))])
    with fails("GUARDRAIL_BLOCKED"):
        await Agent(agent.options, middleware=[], guardrails=no_bob).run("x")
    number = Model(call("structured_response", text=4111111111111111))
    with fails("GUARDRAIL_BLOCKED"):
        await Agent(
            model=number, response_format=Answer, middleware=[pii_redact("credit_card", "block")], runtime=runtime
        ).run("x")


async def test_steered_input_meets_the_agents_redactors_before_the_model(runtime):
    gate = Gate()
    options = {"middleware": [pii_redact("email", apply_to_input=True)], "guardrails": Guardrails(input=[NO_SECRETS])}
    run = asyncio.create_task(Agent(model=Model(gate), runtime=runtime, **options).run("x", session_id="s", run_id="r"))
    await gate.reached.wait()
    for text in (MAIL, "SECRET"):
        await runtime.runs.steer("r", text)
    gate.opened.set()
    with fails("GUARDRAIL_BLOCKED"):
        await run
    assert (await said(runtime, "s"))[-1] == ("user", "[REDACTED_EMAIL]")


@pytest.mark.parametrize("strategy", ["redact", "block"])
async def test_a_result_is_redacted_after_to_result_and_so_is_an_error(runtime, store_path, strategy):
    def fail():
        raise KeyError(MAIL)

    tools = [tool(lambda: Answer(text=MAIL), name="find", to_result=lambda found: ToolResult(found.text)), tool(fail)]
    middleware = [pii_redact("email", strategy, apply_to_tool_results=True)]
    with fails("TOOL_EXECUTION" if strategy == "redact" else "GUARDRAIL_BLOCKED"):
        await Agent(model=Model([call("find"), call("fail")]), tools=tools, middleware=middleware, runtime=runtime).run(
            "x"
        )
    assert "example.org" not in stored(store_path) and (await verdicts(runtime))[0][1] == "result"
