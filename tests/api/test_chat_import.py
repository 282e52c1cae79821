import asyncio
import json
import random
from base64 import b64encode

import pytest

from annalis import Agent, HitlInterrupt, Runtime, chats
from annalis.kernel.log import record
from annalis.middleware import pii_redact
from tests.providers.apis import SPECS, Api, check_any
from tests.providers.server import serving
from tests.stage import Model, assert_valid, call, events, fails, recording, said

PNG = b"\x89PNG\r\n\x1a\n"


def user(content):
    return {"role": "user", "content": content}


def asks(*ids, name="look", arguments="{}"):
    calls = [{"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}} for id_ in ids]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def result(id_, content="seen"):
    return {"role": "tool", "tool_call_id": id_, "content": content}


def lines(*values):
    return "\n".join(map(json.dumps, values)).encode()


async def load(runtime, content, session_id=None, tenant_id="default"):
    data = content if isinstance(content, bytes) else json.dumps(content).encode()
    return await chats.import_chats(
        runtime._parts, data, "chat.json", session_id=session_id, tenant_id=tenant_id, actor="ann"
    )


async def results(runtime):
    messages = await runtime.sessions.messages("chat")
    assert_valid(messages)
    return [None if each.is_error else each.text for each in messages if each.role == "tool"]


@pytest.fixture
async def local(store_path):
    """For what does not depend on the database."""
    async with Runtime(f"sqlite:///{store_path}") as runtime:
        yield runtime


HELLO = [user("Grüße"), {"role": "assistant", "content": "Hi"}]
HELLO_SAID = [("user", "Grüße"), ("assistant", "Hi")]
UNTIDY = [
    result("gone", "from before the cut"),
    {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
    {"role": "assistant", "content": "Welcome", "refusal": None, "tool_calls": None, "audio": None, "weight": 0},
    user(
        [
            {"type": "text", "text": "Look"},
            {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{b64encode(PNG).decode()}"}},
            {"type": "image_url", "image_url": {"url": "https://example.com/a.png", "detail": "low"}},
            {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "mp3"}},
            {"type": "file", "file": {"filename": "a.pdf", "file_data": "JVBERg=="}},
        ]
    ),
    asks("functions.look:0", "functions.look:0", None, name="web.look"),
    result("functions.look:0", ""),
    user([{"type": "file", "file": {"file_id": "file-1"}}]),
    result("functions.look:0", {"rows": 2}),
    asks("cut", arguments='{"command": "echo he'),
    {"role": "system", "content": "Hurry."},
    {"role": "assistant", "tool_calls": [{"id": "c", "type": "custom", "custom": {"name": "sh", "input": "ls"}}]},
    result("c", [{"type": "text", "text": "a.txt"}]),
    {"role": "assistant", "content": None, "function_call": {"name": "old", "arguments": '{"n": 1}'}},
    {"role": "function", "name": "old", "content": None},
    {"role": "assistant", "content": None},
    user(""),
    {"role": "assistant", "content": None, "refusal": "No."},
    asks("last"),
]


@pytest.mark.parametrize(
    ("content", "ids"),
    [
        (HELLO, ["chat"]),
        ({"model": "gpt-4o", "messages": HELLO}, ["chat"]),
        (lines(*HELLO), ["chat"]),
        (lines({"messages": HELLO}, HELLO), ["chat-1", "chat-2"]),
        ([HELLO, {"messages": HELLO}], ["chat-1", "chat-2"]),
        ([HELLO, [], HELLO], ["chat-1", "chat-3"]),
        (b"\xef\xbb\xbf\r\n" + lines(HELLO, HELLO).replace(b"\n", b"\r\n \r\n"), ["chat-1", "chat-2"]),
        (json.dumps(HELLO, indent=2, ensure_ascii=False).encode("utf-16"), ["chat"]),
    ],
    ids=["array", "request", "message lines", "fine-tuning", "nested", "one empty", "windows", "utf-16"],
)
async def test_each_shape_of_file_gives_the_same_sessions(local, content, ids):
    report = await load(local, content)
    assert (report.sessions, report.events, report.skipped) == (ids, len(ids), 0)
    assert [await said(local, id_) for id_ in ids] == [HELLO_SAID] * len(ids)


async def test_the_caller_names_the_sessions_and_their_tenant(runtime):
    assert (await load(runtime, HELLO, "one", "acme")).sessions == ["one"]
    assert (await load(runtime, [HELLO, HELLO], "two", "acme")).sessions == ["two-1", "two-2"]
    stored = await events(runtime, tenant_id="acme")
    assert [(each.session_id, each.actor) for each in stored] == [("one", "ann"), ("two-1", "ann"), ("two-2", "ann")]
    assert await events(runtime) == []


async def test_every_kind_of_message_is_read(runtime):
    report = await load(runtime, UNTIDY)
    messages = await runtime.sessions.messages("chat")
    assert [each.text for each in messages if each.role == "system"] == ["Be brief.", "Hurry."]
    assert [(each.type, each.data or each.url, each.media_type) for each in messages[2].content[1:]] == [
        ("image", PNG, "image/png"),
        ("image", "https://example.com/a.png", None),
        ("audio", b"\0\0\0", "audio/mpeg"),
        ("file", b"%PDF", "application/pdf"),
    ]
    assert [(c.name, c.args, c.malformed) for each in messages for c in each.tool_calls][3:6] == [
        ("look", {}, '{"command": "echo he'),
        ("sh", {"input": "ls"}, None),
        ("old", {"n": 1}, None),
    ]
    assert await results(runtime) == ["", '{"rows": 2}', None, None, "a.txt", "", None]
    assert messages[-3].text == "No."
    places = [warning.partition(":")[0] for warning in report.warnings]
    assert places == [f"chat.json, message {number}" for number in (1, 5, 7, 8, 9, 9, 15, 18)]


@pytest.mark.parametrize("name", SPECS)
async def test_every_api_accepts_the_next_request(local, name):
    await load(local, UNTIDY)
    with serving(check_any) as server:
        api = Api(name, server)
        server.will(api.reply("Fine", stream=False))
        agent = Agent(model=api.model(), system_prompt="You are new.", tools=[recording("look", [])], runtime=local)
        assert (await agent.run("Go on", session_id="chat")).text == "Fine"
        sent = json.dumps(server.requests[0].body)
    assert sent.index("You are new.") < sent.index("Be brief.")
    assert "from before the cut" not in sent


async def test_an_orphan_stays_in_the_log_and_out_of_the_transcript(runtime):
    report = await load(runtime, lines(user("Hi"), result("nobody", "lost")))
    assert await said(runtime, "chat") == [("user", "Hi")]
    assert [each.text for each in (await events(runtime))[0].data.orphans] == ["lost"]
    assert report.warnings[0].startswith("chat.json, line 2, message 2: the result for 'nobody' answers no open call")
    with fails("INVALID_INPUT", "not an open tool call"):
        await runtime.sessions.append("chat", [result("nobody")])


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([asks("a", "b"), result("b", "B"), result("a", "A")], ["A", "B"]),
        ([asks("a"), user("?"), asks("b"), result("a", "A"), result("b", "B")], ["A", "B"]),
        ([asks("a"), asks("a"), result("a", "second")], [None, "second"]),
        ([asks("a", "a", "a_2"), result("a_2", "3"), result("a", "1"), result("a", "2")], ["1", "2", "3"]),
        ([asks(None, ""), result(None, "1"), result("", "2")], ["1", "2"]),
        ([asks(7), result(7, "first"), result(7, "again")], ["first"]),
        ([result("a", "early"), asks("a")], [None]),
        ([asks(None), {"role": "function", "name": "other", "content": "x"}], [None]),
    ],
)
async def test_each_result_finds_its_call(local, messages, expected):
    await load(local, messages)
    assert await results(local) == expected


async def test_any_order_of_messages_gives_a_valid_transcript_and_loses_no_result(local):
    chance, ids = random.Random(3), ["a", "b", "a_2", "call_1", None]

    def any_message(number):
        calls = asks(*chance.choices(ids, k=chance.randint(1, 3)))
        return chance.choice([user("?"), calls, *[result(chance.choice(ids), str(number))] * 2])

    conversations = [[any_message(number) for number in range(12)] for _ in range(200)]
    await load(local, conversations)
    for given, event in zip(conversations, await events(local), strict=True):
        assert_valid(event.data.messages)
        kept = [m.text for m in (*event.data.messages, *event.data.orphans) if m.role == "tool" and not m.is_error]
        assert sorted(kept) == sorted(each["content"] for each in given if each["role"] == "tool")


async def test_importing_again_adds_only_new_conversations(runtime, elsewhere):
    await load(runtime, lines(UNTIDY, HELLO))
    await Agent(model=Model(), runtime=runtime).run("More", session_id="chat-1")
    before = len(await events(runtime))
    for each in runtime, elsewhere:
        report = await load(each, lines(UNTIDY, HELLO))
        assert (report.events, report.skipped, report.warnings) == (0, 2, [])
    report = await load(runtime, lines(UNTIDY, HELLO, HELLO))
    assert (report.events, report.skipped, len(await events(runtime))) == (1, 2, before + 1)


async def test_the_order_of_keys_is_no_conflict(local):
    await load(local, [asks("a", arguments='{"x": 1, "y": 2}')])
    assert (await load(local, [asks("a", arguments='{"y": 2, "x": 1}')])).skipped == 1
    with fails("CONFLICT"):
        await load(local, [asks("a", arguments='{"y": 1, "x": 2}')])


async def test_two_imports_at_once_store_the_file_once(runtime, elsewhere):
    reports = await asyncio.gather(*(load(each, [HELLO] * 20) for each in (runtime, elsewhere)))
    assert sorted(report.events for report in reports) == [0, 20]


async def test_one_conflict_refuses_the_whole_file(runtime):
    await runtime.sessions.append("chat-2", [user("Mine")])
    with fails("CONFLICT", "line 2: session 'chat-2' exists"):
        await load(runtime, lines(HELLO, HELLO, HELLO))
    assert len(await events(runtime)) == 1


async def test_an_erased_session_does_not_come_back(runtime):
    await load(runtime, HELLO)
    await runtime.sessions.erase("chat")
    report = await load(runtime, HELLO)
    assert (report.events, await said(runtime, "chat")) == (0, [])
    assert "has been erased" in report.warnings[0]


async def test_an_encrypted_store_takes_a_file_once(store_url):
    async with Runtime(store_url, encryption_key=b64encode(bytes(range(32))).decode()) as runtime:
        assert [(await load(runtime, [HELLO, HELLO])).events for _ in range(2)] == [2, 0]
        assert await said(runtime, "chat-2") == HELLO_SAID
        rows = await (await runtime._parts()).store.read_log(0, 100)
        assert not any("Grüße".encode() in row.state for row in rows)


async def test_text_arguments_and_orphans_are_redacted(store_url):
    secret = "ann@example.com"
    messages = [
        user([{"type": "text", "text": secret}, {"type": "note", "note": secret}]) | {"name": secret},
        asks("a", arguments=json.dumps({"to": secret})),
        asks("b", arguments=f'{{"to": "{secret} '),
        result("a", secret),
        result("orphan", secret),
    ]
    async with Runtime(store_url, redact=pii_redact("email")) as runtime:
        assert [(await load(runtime, messages)).events for _ in range(2)] == [2, 0]
        appended, note = await events(runtime)
    assert secret not in appended.model_dump_json()
    assert note.data.redacted


async def test_a_redactors_refusal_writes_nothing(store_url):
    async with Runtime(store_url, redact=lambda text: {"fine": text}[text]) as runtime:
        with fails("GUARDRAIL_BLOCKED", "line 2, message 1"):
            await load(runtime, lines([user("fine")], [user("secret")]))
        assert await events(runtime) == []


def deep(depth):
    return "[" * depth + "]" * depth


BAD = {
    "holds no messages": b" \n",
    "line 3: what starts here is not JSON": lines(HELLO) + b'\n\n[{"role": "us',
    "line 2: it is not valid utf-8": lines(HELLO) + b'\n["\xfc"]',
    "line 1: it is nested too deeply": deep(200_000).encode(),
    "line 1: it holds a number with too many digits": b"9" * 5000,
    "message 1: it is nested too deeply": [user([{"type": "odd", "odd": json.loads(deep(100))}])],
    "line 2: expected an array of messages.*not a single message": lines(HELLO, user("Hi")),
    'not an object whose "messages" is null': {"messages": None},
    "conversation 2, message 2: its role 'robot' is none of": [HELLO, [user("Hi"), {"role": "robot"}]],
    "message 1: role is missing": [{"from": "human", "value": "Hi"}],
    "message 1: it has no content": [{"role": "user", "parts": ["Hi"]}],
    "message 2: it must be an object, not null": [user("Hi"), None],
    "its content must be a string or an array of parts, not a number": [user(float("nan"))],
    "message 1: a tool call has no name": [asks("a", name=None)],
    "only the assistant": [asks("a") | {"role": "user"}],
    "its image is not base64": [user([{"type": "image_url", "image_url": {"url": "data:image/png;base64,..."}}])],
}


@pytest.mark.parametrize("cause", BAD)
async def test_a_bad_file_is_refused_with_its_place_and_cause(local, cause):
    with fails("INVALID_INPUT", cause):
        await load(local, BAD[cause])
    assert await events(local) == []


async def test_odd_values_are_stored_and_recognised_again(runtime):
    odd = ['{"n": NaN}', f'{{"n": {deep(100)}}}', deep(5000), "[1]", {"n": float("nan")}]
    messages = [
        user("a\0b\ud83d"),
        user([{"type": "odd", "n": float("nan"), "\ud83d": "\udc00"}]),
        asks("\ud83d", "\ud83e", "\0", name="\0\ud83d", arguments='{"$bytes": "\ud83d"}'),
        *(asks("a", arguments=each) for each in odd),
    ]
    assert [(await load(runtime, messages)).events for _ in range(2)] == [1, 0]
    stored = await runtime.sessions.messages("chat")
    assert_valid(stored)
    calls = [each for message in stored for each in message.tool_calls]
    assert (stored[0].text, calls[0].args) == ("a\0b\ufffd", {"$bytes": "\ufffd"})
    assert [each.malformed for each in calls[3:]] == [*odd[:4], '{"n": NaN}']
    assert [each.id for each in await runtime.sessions.list()] == ["chat"]


async def test_a_long_conversation_is_split_between_rounds(runtime, monkeypatch):
    monkeypatch.setattr(record, "MAX_CONTENT_BYTES", 4000)
    messages = [each for n in range(9) for each in (asks("a", "b"), result("a", str(n) * 900), result("b"))]
    report = await load(runtime, messages)
    assert report.events == (await load(runtime, messages)).skipped > 2
    for event in await events(runtime):
        assert_valid(event.data.messages)
    assert (await results(runtime))[::2] == [str(n) * 900 for n in range(9)]
    with fails("VALUE_TOO_LARGE", "message 2: it, with any results of its calls, is too large"):
        await load(runtime, [user("Hi"), asks("a"), result("a", "x" * 4000)], "other")


async def test_a_file_over_the_limit_is_refused(local):
    with fails("VALUE_TOO_LARGE", "larger than 256 MiB"):
        await load(local, bytes(chats.MAX_BYTES + 1))


async def test_a_turn_after_an_approval_and_a_restart_is_valid(runtime, elsewhere):
    effects = []
    tools = [recording("send", effects, requires_approval=True)]
    agent = Agent(model=Model(call("send"), "sent"), tools=tools, runtime=runtime)
    with pytest.raises(HitlInterrupt):
        await agent.run("Send it", session_id="s")
    kinds = [each.type for each in await events(runtime)]
    assert kinds.index("model.completed") < kinds.index("approval.requested")
    await runtime.approvals.approve((await runtime.approvals.list_pending())[0].id)
    await agent.resume(session_id="s")
    await runtime.close()
    await Agent(model=(model := Model("again")), tools=tools, runtime=elsewhere).run("And now?", session_id="s")
    assert [each.role for each in model.requests[0][1:]] == ["user", "assistant", "tool", "assistant", "user"]
    assert effects == [("send", 0)]
