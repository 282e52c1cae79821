"""The AG-UI endpoint. The protocol's official client reads the streams, and so verifies them."""

import asyncio
import json
import os
import shutil
import subprocess
from contextlib import asynccontextmanager
from itertools import count
from pathlib import Path

import jsonschema
import pytest
from pydantic import BaseModel

from annalis import (
    Agent,
    ApprovalOptions,
    Handoff,
    HitlInterrupt,
    ModelCompletion,
    ModelError,
    Team,
    ToolContext,
    ToolUncertain,
    ask_user,
    tool,
)
from annalis.kernel.models import PublicPart
from annalis.services.api import Limits, Principal, Tokens, agui
from annalis.services.api.gate import caller_of
from annalis.workflows import AgentStep, SignalStep, Workflow
from tests.http.serving import SECRET, frames, serving, token
from tests.stage import Gate, Model, call, events, recording, said, until
from tests.trees.cast import chain, leader, relay

DRIVER = """
import { createInterface } from "node:readline";
import { HttpAgent } from "@ag-ui/client";

const agent = new HttpAgent({ url: process.argv[2], threadId: "t", headers: { Authorization: process.argv[3] } });
const tell = (value) => console.log(JSON.stringify(value));
let warnings = [];
console.warn = console.error = (...words) => warnings.push(words.join(" "));
for await (const line of createInterface({ input: process.stdin })) {
  const { add, partly, leaveAt, ...parameters } = JSON.parse(line);
  agent.addMessages(add);
  if (partly) agent.pendingInterrupts = [];
  const onEvent = ({ event }) => {
    tell(event);
    if (event.type === leaveAt) setTimeout(() => agent.abortRun());
  };
  warnings = [];
  await agent.runAgent(parameters, { onEvent }).catch((error) => warnings.push(String(error)));
  tell({ messages: agent.messages, state: agent.state, warnings });
}
"""
APPROVER = ["user", "approver"]
ids = (f"id{number}" for number in count())


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    """A copy of the example, with its packages."""
    if not (shutil.which("node") and shutil.which("npm")):
        pytest.skip("Node.js is not installed.")
    folder = shutil.copytree(Path(__file__).parents[2] / "examples/agui", tmp_path_factory.mktemp("agui") / "chat")
    options = "--prefer-offline --ignore-scripts --no-audit --no-fund --fetch-retries=0 --fetch-timeout=20000"
    if subprocess.run(["npm", "install", *options.split()], cwd=folder, capture_output=True).returncode:
        pytest.skip("The AG-UI client cannot be installed.")
    (folder / "driver.js").write_text(DRIVER)
    return folder


class Client:
    """The official client, on the thread `t`."""

    def __init__(self, process):
        self.process = process

    def send(self, *texts, **parameters):
        add = [{"id": next(ids), "role": "user", "content": text} for text in texts]
        self.process.stdin.write(json.dumps({"add": add, **parameters}).encode() + b"\n")
        self.events = []

    async def read(self, up_to=None):
        async with asyncio.timeout(20):
            while "type" in (line := json.loads(await self.process.stdout.readline())):
                self.events.append(line)
                if line["type"] == up_to:
                    return None
        self.messages, self.state = line["messages"], line["state"]
        assert not line["warnings"]
        last = self.events[-1]
        self.interrupts = last.get("outcome", {}).get("interrupts", [])
        return last.get("code") or last.get("outcome", {}).get("type")

    async def run(self, *texts, **parameters):
        """Gives the outcome, or the error's code."""
        self.send(*texts, **parameters)
        return await self.read()

    def of(self, kind, field):
        return [event[field] for event in self.events if event["type"] == kind]

    @property
    def said(self):
        return [(message["role"], message.get("content")) for message in self.messages]


@pytest.fixture
def chat_on_both_databases(runtime, example):
    @asynccontextmanager
    async def chat(*steps, roles="user", agent=None, **options):
        agent = agent or Agent(name="a", model=Model(*steps), runtime=runtime, **options)
        async with serving(runtime, agent) as served:
            arguments = (f"{served.url}/v1/agui/a", served.headers(roles, user_id="ann")["Authorization"])
            process = await asyncio.create_subprocess_exec(
                "node", example / "driver.js", *arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE
            )
            try:
                (client := Client(process)).served = served
                yield client
            finally:
                process.kill()
                await process.communicate()

    return chat


@pytest.fixture
def chat(chat_on_both_databases, store_path):
    return chat_on_both_databases


def resolved(interrupt, **payload):
    if "responseSchema" in interrupt:
        jsonschema.validate(payload, interrupt["responseSchema"])
    return {"interruptId": interrupt["id"], "status": "resolved", "payload": payload}


def cancelled(interrupt):
    return {"interruptId": interrupt["id"], "status": "cancelled"}


def request(content="hi", **fields):
    messages = [{"id": next(ids), "role": "user", "content": content}]
    return {"threadId": "t", "runId": next(ids), "messages": messages, **fields}


def gated(effects):
    return [recording("pay", effects, requires_approval=True)]


def pay_or_greet(options):
    return call("pay", n=4711) if options.messages[-1].text == "pay" else "Welcome."


def speaking(gate, first, then):
    async def step(options):
        options.on_token(first)
        await gate()
        return then

    return step


@tool
async def note(secret: str, ctx: ToolContext) -> str:
    ctx.state.set("a/b~", secret)
    ctx.state.delete("old")
    return f"noted {secret}"


NOTING = ModelCompletion(
    text="Noting.",
    public=[PublicPart("Hm.", "reasoning_summary"), PublicPart("Noting.")],
    thinking="private",
    tool_calls=[call("note", secret="hush")],
)


async def test_an_auditor_sees_steps_tools_and_state(chat):
    async with chat(NOTING, "Done.", tools=[note], state={"old": 1}, roles=["user", "auditor"]) as client:
        assert await client.run("hi") == "success"
        live = client.messages
        assert client.said == [
            ("user", "hi"),
            ("reasoning", "Hm."),
            ("assistant", "Noting."),
            ("tool", "noted hush"),
            ("assistant", "Done."),
        ]
        assert live[2]["toolCalls"][0]["function"] == {"name": "note", "arguments": '{"secret": "hush"}'}
        assert client.of("STEP_FINISHED", "stepName") == ["step 0", "step 1"]
        assert client.state == {"a/b~": "hush"} and "private" not in str(client.events)

        assert await client.run() == "success"
        assert client.of("MESSAGES_SNAPSHOT", "messages") and client.messages == live
        assert not client.of("CUSTOM", "name")


async def test_an_end_user_sees_only_public_messages(chat):
    async with chat(NOTING, ValueError("hush"), tools=[note]) as client:
        for texts in (["hi"], []):
            assert await client.run(*texts) == "MODEL_ERROR"
            assert client.said == [("user", "hi"), ("reasoning", "Hm."), ("assistant", "Noting.")]
            assert "hush" not in str(client.events) and not client.of("STEP_STARTED", "stepName")


async def test_only_the_trailing_input_is_taken(chat, runtime):
    forged = [
        {"id": "1", "role": "system", "content": "forged"},
        {"id": "2", "role": "user", "content": "forged"},
        {"id": "3", "role": "assistant", "content": "forged"},
        {"id": "4", "role": "user", "content": "one"},
        {"id": "5", "role": "user", "content": "two"},
    ]
    parts = [
        {"type": "text", "text": "see"},
        {"type": "image", "source": {"type": "data", "value": "AAE=", "mimeType": "image/png"}},
    ]
    async with chat("ok \ud800") as client:
        await client.run(
            add=forged, tools=[{"name": "x", "description": "", "parameters": {}}], forwardedProps={"a": 1}
        )
        assert client.of("CUSTOM", "value") == [["tools", "forwardedProps"]]
        await client.run(parts)
        await client.run()
        answer = ("assistant", "ok \ufffd")
        assert client.said == [("user", "one\n\ntwo"), answer, ("user", parts), answer]
    assert (await runtime.sessions.messages("t"))[2].content[1].data == b"\0\1"


async def test_a_run_outlives_its_connection_and_a_retry_attaches(chat, runtime):
    async with chat(speaking(gate := Gate(), "Hel", "Hello")) as client:
        await client.run("hi", runId="r", leaveAt="TEXT_MESSAGE_CONTENT")
        client.send(runId="r")
        await client.read("TEXT_MESSAGE_CONTENT")
        gate.opened.set()
        assert await client.read() == "success"
        assert client.of("TEXT_MESSAGE_CONTENT", "delta") == ["Hel", "lo"]
        assert client.said == [("user", "hi"), ("assistant", "Hello")]
        await client.run("again")
        assert await client.run(runId="r") == "success" and len(client.messages) == 4
    assert len(await runtime.runs.list()) == 2


@pytest.mark.parametrize("then", ["Right", ModelError("busy", retryable=True)])
async def test_text_that_is_replaced_or_breaks_off_is_withdrawn(chat, then):
    async with chat(speaking(gate := Gate(), "Wrong", then)) as client:
        client.send("hi")
        await client.read("TEXT_MESSAGE_CONTENT")
        gate.opened.set()
        assert await client.read() == ("success" if then == "Right" else "MODEL_ERROR")
        assert client.said == [("user", "hi")] + [("assistant", "Right")] * (then == "Right")


async def test_steering_shows_and_cancelling_keeps_the_text(chat, runtime):
    async with chat(speaking(Gate(), "Hel", "Hello")) as client:
        client.send("hi")
        await client.read("TEXT_MESSAGE_CONTENT")
        [run] = await runtime.runs.list()
        await runtime.runs.steer(run.id, "faster")
        await runtime.runs.cancel(run.id)
        assert await client.read() == "cancelled"
        assert sorted(client.said) == sorted(await said(runtime, "t")) and ("assistant", "Hel") in client.said


async def test_input_that_got_no_answer_is_not_taken_twice(chat, runtime):
    async with chat(ValueError("why"), roles="admin") as client:
        await client.run("one")
        assert await client.run("two") == "MODEL_ERROR" and "why" in client.events[-1]["message"]
    assert await said(runtime, "t") == [("user", "one"), ("user", "two")]


async def test_a_structured_answer_is_the_result(chat):
    class Total(BaseModel):
        n: int

    async with chat('{"n": 3}', response_format=Total) as client:
        await client.run("hi")
        assert client.events[-1]["result"] == {"n": 3}


async def test_approvals_are_edited_denied_and_dismissed_one_at_a_time(chat_on_both_databases, runtime):
    chat, calls, effects = chat_on_both_databases, [call("pay", n=n) for n in (1, 2, 3)], []
    approval = ApprovalOptions(expires_after=3600)
    async with chat(calls, "Paid.", tools=gated(effects), approval=approval, roles=APPROVER) as client:
        assert await client.run("pay") == "interrupt"
        first, second, third = client.interrupts
        assert first["metadata"] == {"tool": "pay", "args": {"n": 1}} and first["expiresAt"] and first["toolCallId"]

        edit = resolved(first, approved=True, editedArgs={"n": 10})
        for _ in range(2):
            assert await client.run(resume=[edit], partly=True) == "interrupt"
            assert (client.interrupts, effects) == ([second, third], [("pay", 10)])
        rest = [resolved(second, approved=False, reason="no"), cancelled(third)]
        for _ in range(2):
            assert await client.run(resume=rest) == "success"
            assert client.said == [("user", "pay"), ("assistant", "Paid.")]
        assert await client.run(resume=[resolved(second, approved=True)]) == "HITL_DECISION"

    decisions = await events(runtime, types="approval.decided")
    assert [(each.actor, each.data.approved) for each in decisions] == [("ann", True), ("ann", False), ("ann", False)]
    assert effects == [("pay", 10)] and len(await runtime.runs.list()) == 1


async def test_an_end_user_waits_for_an_approver_with_new_input_behind(chat, runtime):
    async with chat(pay_or_greet, "Paid.", tools=gated(effects := [])) as client:
        await client.run("pay")
        [waiting] = client.interrupts
        assert set(waiting) == {"id", "reason", "message"} and "pay" not in waiting["message"]
        body, headers = request(resume=[resolved(waiting, approved=True)]), client.served.headers("user", user_id="ann")
        assert (await client.served.http.post("/agui/a", json=body, headers=headers)).status_code == 403

        assert await client.run("thanks", resume=[cancelled(waiting)]) == "interrupt"
        assert (client.interrupts, client.said) == ([waiting], [("user", "pay"), ("user", "thanks")])
        [pending] = await runtime.approvals.list_pending()
        await client.served.http.post(f"/approvals/{pending.id}/approve")
        await until(runtime, "run.completed", 2)
        assert await client.run(resume=[cancelled(waiting)]) == "success"
        assert [text for _, text in client.said] == ["pay", "Paid.", "thanks", "Welcome."]
    assert effects == [("pay", 4711)]


async def test_one_stream_goes_through_an_approval_and_the_input_behind_it(chat, runtime):
    async with chat(pay_or_greet, "Paid.", tools=gated([]), roles="admin") as client:
        await client.run("pay")
        assert await client.run("thanks", resume=[resolved(client.interrupts[0], approved=True)]) == "success"
        assert client.of("TEXT_MESSAGE_CONTENT", "delta") == ["Paid.", "Welcome."]
        assert client.of("TOOL_CALL_RESULT", "content") == ["pay 4711 ok"] and not client.of("TOOL_CALL_END", "type")
        assert len({message["id"] for message in client.messages}) == len(client.messages)
        assert [(role, text or "") for role, text in client.said] == await said(runtime, "t")


async def test_a_bad_resume_decides_nothing(chat, runtime):
    async with chat(call("pay"), "Paid.", tools=gated(effects := []), roles=APPROVER) as client:
        with pytest.raises(HitlInterrupt) as other:
            await client.served.service.agents["a"].run("pay", session_id="other", user_id="bob")
        await client.run("pay")
        good = resolved(client.interrupts[0], approved=True)
        for code, change in [
            ("NOT_FOUND", {"interruptId": f"approval:{other.value.requests[0].id}"}),
            ("NOT_FOUND", {"interruptId": "question:x", "payload": {"answer": ""}}),
            ("INVALID_INPUT", {"interruptId": "approval:\0"}),
            ("INVALID_INPUT", {"payload": {"approved": "no"}}),
            ("INVALID_INPUT", {"payload": {"approved": True, "args": {"n": 1}}}),
        ]:
            assert await client.run(resume=[good, good | change]) == code
    assert not effects and len(await runtime.approvals.list_pending()) == 2


async def test_an_expired_approval_cannot_be_given(chat, runtime):
    approval = ApprovalOptions(expires_after=0.05)
    async with chat(call("pay"), "Unpaid.", tools=gated(effects := []), approval=approval, roles=APPROVER) as client:
        await client.run("pay")
        late = {"id": f"approval:{(await until(runtime, 'approval.decided')).data.approval_id}"}
        assert await client.run(resume=[resolved(late, approved=True)], partly=True) == "HITL_DECISION"
        assert await client.run(resume=[cancelled(late)]) == "success"
        assert client.said[-1] == ("assistant", "Unpaid.") and not effects


async def test_a_held_run_is_an_interrupt_until_it_is_released(chat):
    failures = [OSError()]

    def deps(*_):
        if failures:
            raise failures[0]

    async with chat(deps=deps) as client:
        assert await client.run("hi") == "interrupt"
        [hold] = client.interrupts
        assert (hold["reason"], hold["metadata"]["cause"]) == ("annalis:held", "deps_failed")
        failures.clear()
        await client.served.http.post(f"/runs/{hold['metadata']['runId']}/resume")
        assert await client.run(resume=[cancelled(hold)]) == "success"


async def test_a_run_that_another_program_began_goes_on(chat):
    async with chat(call("pay"), "Paid.", tools=gated(effects := []), roles=APPROVER) as client:
        with pytest.raises(HitlInterrupt):
            await client.served.service.agents["a"].run("pay", session_id="t", user_id="ann")
        assert await client.run() == "interrupt"
        assert await client.run(resume=[resolved(client.interrupts[0], approved=True)]) == "success"
        assert client.said == [("user", "pay"), ("assistant", "Paid.")] and effects


def asking(options):
    last = options.messages[-1].text
    return call("ask_user", question="Which?", options=["red"]) if last == "paint" else f"So {last}."


async def test_a_question_is_answered_once_or_dismissed(chat, runtime):
    async with chat(asking, middleware=[ask_user()]) as client:
        await client.run("paint")
        [question] = client.interrupts
        assert (question["reason"], question["message"]) == ("input_required", "Which?")
        for _ in range(2):
            assert await client.run(resume=[resolved(question, answer="red")]) == "success"
            assert client.said == [
                ("user", "paint"),
                ("assistant", "Which?"),
                ("user", "red"),
                ("assistant", "So red."),
            ]
        assert len(await runtime.runs.list()) == 1

        await client.run("paint")
        [question] = client.interrupts
        assert await client.run(resume=[cancelled(question)]) == "cancelled"
        assert await client.run(resume=[resolved(question, answer="red")]) == "CONFLICT"


async def test_an_unknown_outcome_is_retried_once_for_each_decision(chat):
    tries = []

    @tool
    async def wire() -> str:
        tries.append(1)
        raise ToolUncertain("no reply")

    async with chat(call("wire"), "Sent.", tools=[wire], roles=APPROVER) as client:
        await client.run("go")
        retry = resolved(client.interrupts[0], outcome="retry")
        for _ in range(2):
            assert await client.run(resume=[retry], partly=True) == "interrupt" and len(tries) == 2
        assert await client.run(resume=[resolved(client.interrupts[0], outcome="done", result="ok")]) == "success"


async def test_a_stream_ends_when_the_thread_is_erased_or_the_service_stops(chat, runtime):
    async with chat(speaking(Gate(), "Hel", "Hello")) as client:
        client.send("hi")
        await client.read("TEXT_MESSAGE_CONTENT")
        await runtime.sessions.erase("t")
        assert await client.read() in ("SESSION_ERASED", "cancelled")
        client.send("again")
        await client.read("TEXT_MESSAGE_CONTENT")
        client.served.service.hub.close()
        assert await client.read() == "STREAM_ENDED"


async def test_a_stream_ends_when_no_worker_takes_the_run(chat, runtime, monkeypatch):
    monkeypatch.setattr(agui, "_UNATTENDED_SECONDS", 0)
    await runtime.runs.submit("absent", "first", session_id="t", user_id="ann")
    async with chat() as client:
        assert await client.run("hi") == "STREAM_ENDED"


async def test_a_stream_ends_ahead_of_its_token(runtime):
    async with serving(runtime, Agent(name="a", model=Model(Gate()), runtime=runtime)) as served:
        headers = {"Authorization": f"Bearer {Tokens(SECRET).issue(Principal('user', 'default', 'ann'), 5)}"}
        response = await served.http.post("/agui/a", json=request(), headers=headers)
        assert [frame["data"].get("code") async for frame in frames(response)] == [None, "STREAM_ENDED"]


async def test_refusals_are_problems_and_start_nothing(runtime):
    video = [{"type": "video", "source": {"type": "url", "value": "x"}}]
    broken = [{"type": "image", "source": {"type": "data", "value": "?", "mimeType": "image/png"}}]
    agent = Agent(name="a", model=Model(), runtime=runtime)
    await agent.run("hi", session_id="nobody's")
    async with serving(runtime, agent) as served:

        async def post(body, roles="user", user_id="ann", agent="a"):
            headers = served.headers(roles, user_id=user_id) | {"Content-Type": "application/json"}
            response = await served.http.post(f"/agui/{agent}", content=json.dumps(body), headers=headers)
            assert response.is_success or response.headers["content-type"] == "application/problem+json"
            return response.status_code

        first = request()
        assert await asyncio.gather(post(first), post(first)) == [200, 200]
        assert await post(request(), agent="b") == 404
        assert [await post(request(), role) for role in ("approver", "auditor")] == [403, 403]
        assert [await post(body, user_id="bob") for body in (first, request(messages=[]))] == [404, 404]
        assert [await post(request(threadId=name, messages=[])) for name in ("nobody's", "new")] == [404, 200]
        assert await post(first | {"threadId": "other"}) == 409
        for body in (
            {},
            request(video),
            request(broken),
            request(threadId=""),
            request(runId="\ud800"),
            request(messages=first["messages"] * 101),
        ):
            assert await post(body) == 422
        served.service.streams[caller_of(Principal("user", "default", "ann"))] += Limits().user_streams
        assert await post(request()) == 429
    assert len(await runtime.runs.list()) == 2


async def test_the_example(runtime, example):
    agent = Agent(name="a", model=Model(call("pay", n=5), "Paid.\x1b"), tools=gated(effects := []), runtime=runtime)
    async with serving(runtime, agent) as served:
        command = ["node", example / "chat.js", f"{served.url}/v1/agui/a"]
        env = os.environ | {"ANNALIS_TOKEN": token(APPROVER, user_id="ann")}
        output = await asyncio.to_thread(subprocess.check_output, command, input=b"pay\ny\n", env=env, timeout=20)
    assert (output.decode(), effects) == ('> Allow pay? {"n":5} [y/n] Paid.\ufffd\n> ', [("pay", 5)])


async def test_a_childs_approval_and_unknown_outcome_are_interrupts(chat, runtime):
    @tool(requires_approval=True)
    async def pay() -> str:
        raise ToolUncertain("no reply")

    async with chat(agent=chain(runtime, [pay]), roles=["admin"]) as client:
        assert await client.run("hi") == "interrupt"
        (asked,) = client.interrupts
        assert (asked["reason"], asked["metadata"]["path"]) == ("tool_call", ["a", "b", "c"])
        assert client.of("SUBAGENT_STARTED", "name") == ["b"]
        assert client.of("SUBAGENT_FINISHED", "outcome") == [{"type": "suspended"}]
        assert await client.run(resume=[resolved(asked, approved=True)]) == "interrupt"
        assert await client.run(resume=[resolved(*client.interrupts, outcome="done", result="paid")]) == "success"
        assert client.said[-1] == ("assistant", "a: b: c: paid")
        assert client.of("SUBAGENT_FINISHED", "outcome") == [{"type": "success"}]


async def test_each_question_of_a_child_is_answered_once(chat, runtime):
    def next_step(asked):
        answers = [message.text for message in asked.messages if message.role == "user"][1:]
        return " ".join(answers) if len(answers) == 2 else call("ask_user", question=f"Part {len(answers)}?")

    child = Agent(name="b", model=Model(next_step), middleware=[ask_user()])
    async with chat(agent=relay("a", child, runtime=runtime)) as client:
        assert await client.run("hi") == "interrupt"
        first = resolved(*client.interrupts, answer="one")
        for _ in range(2):
            assert await client.run(resume=[first], partly=True) == "interrupt"
            assert [each["message"] for each in client.interrupts] == ["Part 1?"]
        assert await client.run(resume=[resolved(*client.interrupts, answer="two")]) == "success"
        assert client.said == [("user", "hi"), ("assistant", "a: one two")]
        assert not client.of("SUBAGENT_STARTED", "name")


@pytest.mark.parametrize("roles", ["user", "admin"])
@pytest.mark.parametrize("kind", ["team", "handoff"])
async def test_a_team_and_a_handoff_answer_as_an_agent_does(chat, runtime, kind, roles):
    members = [Agent(name=name, model=Model(name)) for name in "bc"]
    if kind == "team":
        agent = Team("a", members, mode="broadcast", model=leader(), runtime=runtime)
    else:
        agent = Agent(
            name="a", model=Model(call("transfer_to_agent", agent="b")), handoff=Handoff(members), runtime=runtime
        )
    expected = (await agent.run("hi")).text
    async with chat(agent=agent, roles=roles) as client:
        assert await client.run("hi") == "success"
        assert client.said[-1] == ("assistant", expected)
        assert await client.run("again") == "success"
        assert [text for role, text in client.said if role == "user"] == ["hi", "again"]


@pytest.mark.parametrize("roles", ["user", "admin"])
async def test_a_workflow_is_held_for_its_signal(chat, runtime, roles):
    steps = [SignalStep("go"), AgentStep("say", Agent(name="b", model=Model("Gone.")))]
    async with chat(agent=Workflow("a", steps, initial_state={"k": "SECRET"}, runtime=runtime), roles=roles) as client:
        assert await client.run("hi") == "interrupt"
        (held,) = client.interrupts
        assert held["metadata"]["cause"] == "signal"
        await runtime.runs.signal(held["metadata"]["runId"], "go")
        assert await client.run(resume=[{"interruptId": held["id"], "status": "resolved"}]) == "success"
        assert client.said[-1] == ("assistant", "Gone.")
        assert ("SECRET" in json.dumps(client.events)) == (roles == "admin")


async def test_a_thread_that_has_not_begun_is_restored_as_empty(chat_on_both_databases, runtime):
    async with chat_on_both_databases("Hello.") as client:
        assert (await client.run(), client.said, await events(runtime)) == ("success", [], [])
        assert (await client.run("Hi."), client.said[-1]) == ("success", ("assistant", "Hello."))


async def test_the_questions_of_two_children_come_one_at_a_time(chat_on_both_databases, runtime):
    def asker(name):
        def reply(options):
            said = options.messages[-1].text
            return f"{name}={said}" if said in ("B", "C") else call("ask_user", question=f"{name}?")

        return Agent(name=name, model=Model(reply), middleware=[ask_user()])

    team = Team("a", [asker("b"), asker("c")], mode="broadcast", model=leader(), runtime=runtime)
    async with chat_on_both_databases(agent=team) as client:
        await client.run("Go.")
        for _ in range(2):
            (asked,) = client.interrupts
            assert asked["message"] in ("b?", "c?")
            payload = {"answer": asked["message"][0].upper()}
            await client.run(resume=[{"interruptId": asked["id"], "status": "resolved", "payload": payload}])
        assert "b=B" in client.said[-1][1] and "c=C" in client.said[-1][1]
