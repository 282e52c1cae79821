"""Any agent, between a recogniser and a synthesiser. Here a frame holds its own words."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from annalis import (
    Agent,
    AgentStep,
    Guardrail,
    Guardrails,
    InvalidInput,
    ModelCompletion,
    ModelError,
    Runtime,
    Workflow,
    ask_user,
    tool,
)
from annalis.testing import check_replay
from annalis.voice import Onset, StreamingVoicePipeline, Utterance
from annalis.voice.sentences import Sentences
from tests.stage import USAGE, Gate, Model, call, events, fails, recording, said, until
from tests.voice.host import eventually, play, turns, up_to


class Ears:
    async def prepare(self):
        return 16_000

    async def listen(self, audio):
        async for frame in audio:
            yield Onset()
            yield Utterance(frame.decode("utf-16-le"))


class Mouth:
    """A tenth of a second for each word."""

    def __init__(self):
        self.spoken = []

    async def prepare(self):
        return 8000

    async def speak(self, sentence):
        self.spoken.append(sentence)
        if "unspeakable" in sentence:
            raise RuntimeError("no such word")
        yield bytes(1600 * len(sentence.split()))


def pipeline(agent, mouth=None):
    return StreamingVoicePipeline(agent, recogniser=Ears(), synthesiser=mouth or Mouth())


async def say(session, text):
    await session.send_audio(text.encode("utf-16-le"))


def streaming(*pieces):
    """A step of a model. A piece is text, or something to wait for or raise."""

    async def step(options):
        for piece in pieces:
            if isinstance(piece, Exception):
                raise piece
            options.on_token(piece) if isinstance(piece, str) else await piece()
        return ModelCompletion(text="".join(piece for piece in pieces if isinstance(piece, str)), usage=USAGE)

    return step


async def test_the_first_sentence_is_spoken_while_the_rest_is_written(runtime):
    gate, mouth = Gate(), Mouth()
    agent = Agent(model=Model(streaming("Hello, Dr. Who. It is", gate, " 3.5 degrees.")), runtime=runtime)
    async with pipeline(agent, mouth).connect(session_id="s") as session:
        await say(session, "Weather?")
        await play(session, 3)
        assert mouth.spoken == ["Hello, Dr. Who."]
        gate.opened.set()
        await up_to(session, "turn")
    assert mouth.spoken == ["Hello, Dr. Who.", "It is 3.5 degrees."]
    assert await said(runtime, "s") == [("user", "Weather?"), ("assistant", "Hello, Dr. Who. It is 3.5 degrees.")]
    assert await check_replay(agent, "s")


@pytest.mark.parametrize("written", [True, False])
async def test_barge_in_leaves_only_what_was_heard(runtime, written):
    first = streaming("One two. Aaa bbb ccc ddd. Never", *[Gate()] * (not written))
    model = Model(lambda options: "Fine." if options.messages[-1].text == "Stop." else first(options))
    async with pipeline(agent := Agent(model=model, runtime=runtime)).connect(session_id="s") as session:
        await say(session, "Count.")
        await play(session, 4)
        await say(session, "Stop.")
        await up_to(session, "interrupted", play=False)
        await turns(session, 2)
    assert [message.text for message in model.requests[-1][1:]] == ["Count.", "One two. Aaa bbb", "Stop."]
    assert "ccc ddd" not in str([event.data for event in await events(runtime, "s")])
    assert [e.data.status for e in await events(runtime, "s", types="usage.recorded")] == [
        "reported" if written else "unknown",
        "reported",
    ]
    assert await check_replay(agent, "s")


async def test_nothing_is_spoken_that_a_guardrail_refuses(runtime):
    mouth, guard = Mouth(), Guardrail("no secrets", lambda text, _: "secret" not in text)
    agent = Agent(
        model=Model(streaming("Well. The secret is 7.")), guardrails=Guardrails(output=[guard]), runtime=runtime
    )
    async with pipeline(agent, mouth).connect() as session:
        await say(session, "Tell me.")
        assert (await up_to(session, "error"))[-1].error.code == "GUARDRAIL_BLOCKED"
    assert mouth.spoken == []


@pytest.mark.parametrize("broken", ["model", "synthesiser"])
async def test_after_a_failure_what_was_heard_stays_and_is_not_said_again(runtime, broken):
    gate = Gate()
    rest = ModelError("Overloaded", retryable=True) if broken == "model" else " is unspeakable."
    model = Model(streaming("So far. It", gate, rest))
    async with pipeline(Agent(model=model, max_retries=2, runtime=runtime)).connect(session_id="s") as session:
        await say(session, "Go.")
        await play(session, 2)
        gate.opened.set()
        assert ("Overloaded" if broken == "model" else "synthesiser") in str((await up_to(session, "error"))[-1].error)
    assert (await said(runtime, "s"), len(model.requests)) == ([("user", "Go."), ("assistant", "So far.")], 1)


async def test_a_sub_agents_running_tool_finishes_and_its_next_is_revoked(runtime):
    effects, gate = [], Gate("paid")
    tools = [gate.tool("pay"), recording("mail", effects)]
    clerk = Agent(name="clerk", model=Model([call("pay"), call("mail")], "done"), tools=tools)
    agent = Agent(model=Model(call("clerk", input="Pay."), "ok"), tools=[clerk.as_tool()], runtime=runtime)
    async with pipeline(agent).connect(session_id="s") as session:
        await say(session, "Pay.")
        await gate.reached.wait()
        stopping = asyncio.create_task(session.interrupt())
        await up_to(session, "interrupted")
        gate.opened.set()
        await stopping
    assert (effects, await runtime.runs.list_uncertain()) == ([], [])
    assert [event.data.output for event in await events(runtime, types="tool.completed")] == ["paid"]
    assert [run.status for run in await runtime.runs.list()] == ["cancelled"] * len(await runtime.runs.list())


async def test_a_question_is_spoken_and_the_next_utterance_answers_it(runtime):
    def step(options):
        return "Booked." if options.messages[-1].text == "Friday." else call("ask_user", question="Which day?")

    mouth = Mouth()
    agent = Agent(model=Model(step), middleware=[ask_user()], runtime=runtime)
    async with pipeline(agent, mouth).connect() as session:
        for words in ("Book it.", "Friday."):
            await say(session, words)
            await up_to(session, "turn")
    assert mouth.spoken == ["Which day?", "Booked."]
    assert [run.status for run in await runtime.runs.list()] == ["completed"]


@pytest.mark.parametrize("interrupted", [False, True])
async def test_a_workflows_answer_gets_a_note_if_it_is_cut_short(runtime, interrupted):
    workflow = Workflow(name="w", steps=[AgentStep("s", Agent(name="a", model=Model("Aaa bbb ccc")))], runtime=runtime)
    async with pipeline(workflow).connect(session_id="s") as session:
        await say(session, "Go.")
        await up_to(session, "audio", play=not interrupted)
        await (session.interrupt() if interrupted else up_to(session, "turn"))
    assert ("heard only" in (await said(runtime, "s"))[-1][1]) == interrupted


async def test_a_transport_carries_a_whole_conversation(runtime):
    class Phone:
        played, cleared = 0, 0

        async def receive(self, sample_rate):
            yield "Count.".encode("utf-16-le")
            await eventually(lambda: self.played == 3)
            yield "Bye.".encode("utf-16-le")
            await eventually(lambda: self.played == 6)

        async def play(self, audio, sample_rate, on_played):
            assert (len(audio), sample_rate) == (1600, 8000)
            if self.played < 2:
                await asyncio.to_thread(on_played)
            self.played += 1

        async def clear(self):
            self.cleared += 1

    await pipeline(Agent(model=Model("Aaa bbb ccc"), runtime=runtime)).run(phone := Phone(), session_id="s")
    assert await said(runtime, "s") == [("user", "Count."), ("assistant", "Aaa bbb"), ("user", "Bye.")]
    assert phone.cleared == 2


async def test_words_that_are_being_checked_outlast_an_interruption(runtime):
    gate, model = Gate(True), Model("ok")
    agent = Agent(model=model, guardrails=Guardrails(input=[Guardrail("slow", gate)]), runtime=runtime)
    async with pipeline(agent).connect() as session:
        await say(session, "Send 70 euros")
        await gate.reached.wait()
        await say(session, "to Bob.")
        await until(runtime, "run.cancel_requested")
        gate.opened.set()
        await turns(session, 2)
    assert [[message.text for message in request[1:]] for request in model.requests] == [["Send 70 euros", "to Bob."]]


async def test_the_last_words_before_a_hang_up_are_kept_and_cost_nothing(runtime):
    async with pipeline(Agent(model=(model := Model()), runtime=runtime)).connect(session_id="s") as session:
        await say(session, "Cancel my order.")
    assert (await said(runtime, "s"), model.requests) == ([("user", "Cancel my order.")], [])


class SlowEars(Ears):
    """It knows the words only once the audio has ended."""

    async def listen(self, audio):
        heard = b"".join([frame async for frame in audio])
        await asyncio.sleep(0.05)
        yield Utterance(heard.decode("utf-16-le"))


@pytest.mark.parametrize("is_default", [False, True])
async def test_closing_the_runtime_keeps_the_last_words_and_their_audio(store_url, elsewhere, monkeypatch, is_default):
    monkeypatch.setenv("ANNALIS_STORE", store_url)
    agent = Agent(model=(model := Model()), runtime=None if is_default else Runtime(store_url))
    voice = StreamingVoicePipeline(agent, recogniser=SlowEars(), synthesiser=Mouth())
    async with voice.connect(session_id="s", record_audio=True) as session:
        await say(session, "Cancel my order.")
        await agent.runtime.close()
        assert (await said(elsewhere, "s"), model.requests) == ([("user", "Cancel my order.")], [])
        with fails("STORE_UNAVAILABLE"):
            await up_to(session, "never")
    await agent.runtime.close()
    audio, closed = (await events(elsewhere, "s"))[-2:]
    assert (audio.data.audio.decode("utf-16-le"), closed.data.code) == ("Cancel my order.", "STORE_UNAVAILABLE")


async def test_closing_the_runtime_keeps_what_was_heard_of_a_reply(runtime, elsewhere):
    agent = Agent(model=Model(streaming("One two. Aaa bbb ccc ddd. Never", Gate())), runtime=runtime)
    async with pipeline(agent).connect(session_id="s") as session:
        await say(session, "Count.")
        await play(session, 4)
        await runtime.close()
    assert await said(elsewhere, "s") == [("user", "Count."), ("assistant", "One two. Aaa bbb")]
    assert [each.data.by for each in await events(elsewhere, "s", types="voice.turn_interrupted")] == ["close"]


async def test_a_tool_that_never_ends_holds_up_neither_the_closing_nor_the_last_words(runtime, elsewhere, monkeypatch):
    @tool
    async def wait():
        await gate()

    monkeypatch.setattr("annalis.voice.session._TOOL_SECONDS", 0.05)
    gate, agent = Gate(), Agent(model=Model(call("wait")), tools=[wait], runtime=runtime)
    async with pipeline(agent).connect(session_id="s") as session:
        await say(session, "Pay.")
        await gate.reached.wait()
        await say(session, "Hello?")
        await runtime.close()
    assert (await said(elsewhere, "s"))[-1] == ("user", "Hello?")


async def test_a_broken_recogniser_ends_the_session(runtime):
    async with pipeline(Agent(model=Model(), runtime=runtime)).connect() as session:
        await session.send_audio(b"\x00\xd8")
        with fails("MODEL_ERROR", "recogniser"):
            await up_to(session, "never")


async def test_a_busy_session_is_refused_and_its_run_is_left_alone(runtime):
    agent = Agent(model=Model(gate := Gate()), runtime=runtime)
    running = asyncio.create_task(agent.run("Hi", session_id="s"))
    await gate.reached.wait()
    with fails("SESSION_BUSY"):
        await pipeline(agent).connect(session_id="s")
    gate.opened.set()
    assert (await running).text == "done"
    with pytest.raises(InvalidInput, match="synthesiser"):
        StreamingVoicePipeline(agent, recogniser=Ears(), synthesiser=Ears())


@pytest.mark.parametrize(
    "pieces",
    [
        ["Ask Mr. J. Smith, e.g. today. ", 'He said "No!" ', "It costs 3.50."],
        ["Steps:\n", "1. Open it.\n", "2. Close it."],
        ["你好。", "「好吗？」", "好"],  # noqa: RUF001
        ["So do I. ", "Yes"],
    ],
)
def test_sentences_end_where_a_reader_would_pause(pieces):
    sentences = Sentences()
    assert [*(piece for letter in "".join(pieces) for piece in sentences.add(letter)), sentences.rest] == pieces


@given(st.lists(st.text("ab. ,!\n。", max_size=400) | st.just("x" * 700)))
def test_pieces_are_short_and_add_up_to_the_text(tokens):
    sentences = Sentences()
    pieces = [*(piece for token in tokens for piece in sentences.add(token)), sentences.rest]
    assert "".join(pieces) == "".join(tokens)
    assert max(map(len, pieces)) <= 301
