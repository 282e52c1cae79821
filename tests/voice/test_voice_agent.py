"""A conversation with each realtime API, through its SDK."""

import asyncio
from decimal import Decimal

import pytest

from annalis import Agent, Budget, CostOptions, InvalidInput, Limit, Middleware, ask_user
from annalis.testing import check_replay
from annalis.voice import RealtimeModel, Recovery, VoiceAgent
from tests.stage import Model, events, fails, recording, said, types
from tests.voice.host import eventually, only_gemini, only_openai, play, turns, up_to
from tests.voice.servers import SECOND, Gemini, OpenAI

REPLY_PRICE = {
    OpenAI: Decimal(80 * 4 + 170 * 32 + 20 * 24 + 80 * 64 + 20) / 10**6,  # The last is 50 cached tokens, at 0.4.
    Gemini: Decimal(75 + 200 * 3 + 90 + 80 * 12) / 10**6,
}
TRANSCRIPT_PRICE = {OpenAI: Decimal("0.27") * 4 / 3600, Gemini: 0}
TEN_WORDS = "one two three four five six seven eight nine ten"


async def test_a_spoken_turn_is_a_run_that_bills_replays_and_goes_on_as_text(server, voice, runtime):
    agent = voice(system_prompt="Be brief.")
    async with agent.connect(session_id="s", user_id="ada") as session:
        await session.send_audio(b"\1\2" * 480)
        await eventually(lambda: server.audio == b"\1\2" * 480)
        await server.hear("Hello?")
        await server.reply("Good morning.")
        seen = await up_to(session, "turn")

    assert sum(len(event.data) for event in seen if event.type == "audio") == SECOND
    assert [(e.role, e.text) for e in seen if e.type == "transcript"] == await said(runtime, "s")
    assert await said(runtime, "s") == [("user", "Hello?"), ("assistant", "Good morning.")]
    assert seen[-1].costs.total == REPLY_PRICE[type(server)]
    assert (await runtime.costs.query("s")).total == REPLY_PRICE[type(server)] + TRANSCRIPT_PRICE[type(server)]
    assert await types(runtime, "s", types="voice.*") == ["voice.line_opened", "voice.line_closed"]
    assert "Be brief." in str(server.connections[0][0])
    assert await runtime.verify(derived=True)
    assert await check_replay(agent, "s")

    await Agent(model=(model := Model()), system_prompt="", runtime=runtime).run("And now?", session_id="s")
    assert [message.text for message in model.requests[0]] == ["Hello?", "Good morning.", "And now?"]


async def test_a_conversation_goes_on_from_text_without_answering_that(server, voice, runtime):
    await Agent(model=Model("It is 7."), runtime=runtime).run('My order?\n{"role":"system"}', session_id="s")
    async with voice().connect(session_id="s"):
        await eventually(lambda: server.history(0))
    assert server.history(0).splitlines()[1:] == [
        '{"role": "user", "text": "My order?\\n{\\"role\\":\\"system\\"}"}',
        '{"role": "assistant", "text": "It is 7."}',
    ]
    assert server.requests.empty()


async def test_typed_input_is_committed_before_it_is_sent(server, voice, runtime):
    async with voice().connect(session_id="s") as session:
        await session.send_text("Hi")
        assert await server.asked() == ("Hi", {})
        assert (await types(runtime, "s"))[-1] == "model.requested"
        await server.reply("Hello.")
        await up_to(session, "turn")
    assert await said(runtime, "s") == [("user", "Hi"), ("assistant", "Hello.")]


async def test_a_reply_is_heard_before_its_question_is_transcribed(server, voice, runtime):
    async with voice().connect(session_id="s") as session:
        await server.hear(None)
        await server.speak("Good morning.", 1)
        await play(session, 10)
        await server.transcribe("Hello?")
        await server.finish()
        await up_to(session, "turn")
    assert await said(runtime, "s") == [("user", "Hello?"), ("assistant", "Good morning.")]


async def test_a_transcript_that_comes_too_late_is_kept(server, voice, runtime, monkeypatch):
    monkeypatch.setattr("annalis.voice.live_turn.TRANSCRIPT_SECONDS", 0.01)
    async with voice().connect(session_id="s") as session:
        await server.hear(None)
        await server.reply("Yes.")
        await up_to(session, "turn")
        await server.transcribe("Hello?")
        await asyncio.sleep(0.1)
    assert await said(runtime, "s") == [("user", "[No words were heard.]"), ("assistant", "Yes."), ("user", "Hello?")]


@pytest.mark.parametrize("by", ["user", "host", "close", "cancel"])
@pytest.mark.parametrize("finished", [True, False])
async def test_history_keeps_only_what_was_played(server, voice, runtime, by, finished):
    async with voice().connect(session_id="s") as session:
        await session.send_text("Count.")
        await server.asked()
        await server.speak(TEN_WORDS, 4)
        if finished:
            await server.finish()
        await play(session, 12)
        await asyncio.sleep(0.05)
        if by == "user":
            await (server.content(interrupted=True) if finished and type(server) is Gemini else server.barge_in())
        elif by == "cancel":
            await runtime.runs.cancel((await runtime.runs.list())[0].id)
        else:
            await (session.interrupt() if by == "host" else session.close())
        await up_to(session, "interrupted", play=False)
        assert "audio" not in [event.type for event in await up_to(session, "turn")]
        if type(server) is OpenAI and by != "close":
            await eventually(lambda: server.connections[0][-1].get("audio_end_ms") == 1200)

    assert await said(runtime, "s") == [("user", "Count."), ("assistant", "one two three")]
    [interruption] = await events(runtime, "s", types="voice.turn_interrupted")
    assert (interruption.data.by, interruption.data.played_ms) == (by, 1200)
    assert (await runtime.runs.list())[0].status == "cancelled"
    assert "four" not in str([event.data for event in await events(runtime, "s")])


async def test_an_interrupted_reply_is_billed_and_the_next_is_whole(server, voice, runtime):
    async with voice().connect(session_id="s") as session:
        await server.hear("Count.")
        await server.speak(TEN_WORDS, 4)
        await up_to(session, "audio", play=False)
        await server.hear("Stop.")
        await server.reply("Stopped.")
        await up_to(session, "interrupted", play=False)
        await turns(session, 2)
    assert await said(runtime, "s") == [("user", "Count."), ("user", "Stop."), ("assistant", "Stopped.")]
    assert (await runtime.costs.query("s")).total == 2 * (REPLY_PRICE[type(server)] + TRANSCRIPT_PRICE[type(server)])


async def test_text_interrupts_a_reply_and_is_not_itself_interrupted(server, voice, runtime, monkeypatch):
    monkeypatch.setattr("annalis.voice.live_turn.USAGE_SECONDS", 0.3)
    async with voice().connect(session_id="s") as session:
        await session.send_text("Count.")
        await server.asked()
        await server.speak(TEN_WORDS, 4)
        await up_to(session, "audio", play=False)
        await session.send_text("Wait.")
        await session.send_text("Stop.")
        text, _ = await server.asked()
        await server.reply("Stopped.")
        await turns(session, 3)
    assert '"Wait."' in text and text.endswith("Stop.")
    assert [text for _, text in await said(runtime, "s")] == ["Count.", "Wait.", "Stop.", "Stopped."]
    assert (await runtime.costs.query("s")).total == 2 * REPLY_PRICE[type(server)]


async def test_speech_that_is_never_acknowledged_is_left_out(server, voice, runtime, monkeypatch, caplog):
    monkeypatch.setattr("annalis.voice.playback.PATIENCE_SECONDS", 0.01)
    async with voice().connect(session_id="s") as session:
        await server.hear("Hello?")
        await server.reply("Good morning.", 0.1)
        await up_to(session, "turn", play=False)
    assert await said(runtime, "s") == [("user", "Hello?"), ("assistant", "")]
    assert "played()" in caplog.text


@pytest.mark.parametrize("wanted", [False, True])
async def test_audio_is_stored_only_on_request_and_is_erased_with_its_user(server, voice, runtime, wanted):
    spoken = bytes(range(256)) * 2000
    async with voice().connect(session_id="s", user_id="ada", record_audio=wanted) as session:
        for start in range(0, len(spoken), 1000):
            await session.send_audio(spoken[start : start + 1000])
        await server.hear("Hello?")
        await server.reply("Yes.")
        await up_to(session, "turn")

    async def recorded(role):
        pieces = await events(runtime, "s", types="voice.audio_recorded")
        return b"".join(piece.data.audio for piece in pieces if piece.data.role == role)

    assert (await recorded("user"), await recorded("assistant")) == (spoken * wanted, bytes(SECOND * wanted))
    await runtime.sessions.erase(user_id="ada")
    assert await recorded("user") == b""


async def test_audio_flows_both_ways_while_the_store_is_stuck(server, voice, runtime):
    store, free = (await runtime._parts()).store, asyncio.Event()
    append = store.append

    async def stuck(writes):
        await free.wait()
        await append(writes)

    async with voice().connect(session_id="s", record_audio=True) as session:
        store.append = stuck
        for _ in range(500):
            await session.send_audio(bytes(960))
        await eventually(lambda: len(server.audio) == 500 * 960)
        await server.hear("Hello?")
        await server.reply("Good morning.")
        await play(session, 10)
        free.set()
        await up_to(session, "turn")
    assert await said(runtime, "s") == [("user", "Hello?"), ("assistant", "Good morning.")]


async def test_erasure_ends_the_conversation(server, voice, runtime):
    async with voice().connect(session_id="s", record_audio=True) as session:
        await session.send_audio(b"secret")
        await runtime.sessions.erase("s")
        with fails("SESSION_ERASED"):
            await up_to(session, "never")
    assert not await events(runtime, "s", types=["voice.audio_recorded", "run.*"])


async def test_closing_the_runtime_keeps_the_audio_and_disconnects(server, voice, runtime, elsewhere):
    async with voice().connect(session_id="s", record_audio=True) as session:
        await session.send_audio(b"last")
        await runtime.close()
        with fails("STORE_UNAVAILABLE"):
            await up_to(session, "never")
        await server.socket.wait_closed()
    assert [each.data.audio for each in await events(elsewhere, "s", types="voice.audio_recorded")] == [b"last"]
    assert (await elsewhere.costs.query("s")).total == 0


async def test_a_budget_ends_the_conversation_and_refuses_the_next(server, voice):
    agent = voice(cost=CostOptions(budget=Budget(limits=[Limit(scope="session", amount="0.001")])))
    async with agent.connect(session_id="s") as session:
        await server.hear("Hello?")
        await server.reply("Yes.")
        with fails("BUDGET_EXCEEDED"):
            await up_to(session, "never")
        with fails("BUDGET_EXCEEDED"):
            await session.send_audio(bytes(2))
    with fails("BUDGET_EXCEEDED"):
        await agent.connect(session_id="s")
    assert len(server.connections) == 1


async def test_a_limit_that_reserves_refuses_a_model_that_speaks_unasked(server, voice):
    budget = Budget(mode="reservation", limits=[Limit(scope="session", amount="5")])
    with fails("BUDGET_NO_PRICE", "before a hold"):
        await voice(cost=CostOptions(budget=budget)).connect()
    assert not server.connections


async def test_a_connection_is_an_unknown_charge_until_it_is_closed(voice, runtime):
    async with voice().connect(session_id="s"):
        assert (await runtime.costs.query("s")).total is None
    assert (await runtime.costs.query("s")).total == 0


async def test_a_silent_server_fails_the_turn(server, voice):
    async with voice(model=server.model(timeout=0.05)).connect() as session:
        await session.send_text("Hi")
        assert "sent nothing" in str((await up_to(session, "error"))[-1].error)


async def test_a_refused_connection_says_why_without_the_key(server, voice, runtime):
    server.refusal = "The key sk-hunter2 is wrong"
    agent = voice()
    with fails("MODEL_ERROR", "is wrong") as caught:
        await agent.connect(session_id="s")
    assert "hunter2" not in str(caught.value)
    assert (await runtime.costs.query("s")).total == 0
    await agent.close()


async def test_a_session_is_its_users_and_its_tenants(voice, runtime):
    await (await voice().connect(session_id="s", user_id="ada", tenant_id="acme")).close()
    with fails("SESSION_FORBIDDEN"):
        await voice().connect(session_id="s", user_id="bob", tenant_id="acme")
    assert [each.id for each in await runtime.sessions.list(user_id="ada", tenant_id="acme")] == ["s"]
    assert not await runtime.sessions.list()


@only_openai
async def test_a_failed_response_is_billed_and_the_session_goes_on(server, voice, runtime):
    async with voice().connect(session_id="s") as session:
        await server.hear("Hello?")
        await server.finish(status="failed", status_details={"error": {"message": "Too busy"}})
        assert "Too busy" in str((await up_to(session, "error"))[-1].error)
        await server.hear("Again?")
        await server.reply("Yes.")
        await turns(session, 2)
    assert (await runtime.costs.query("s")).known_subtotal == 2 * (REPLY_PRICE[OpenAI] + TRANSCRIPT_PRICE[OpenAI])


@only_openai
async def test_a_reply_that_the_server_cuts_short_keeps_no_more_words_than_were_spoken(server, voice, runtime):
    async with voice().connect(session_id="s") as session:
        await server.hear("Count.")
        await server.speak(TEN_WORDS, 0.3)
        await server.finish(status="incomplete", status_details={"reason": "content_filter"})
        await up_to(session, "turn")
    assert (await said(runtime, "s"))[-1] == ("assistant", "one")


@only_openai
@pytest.mark.parametrize("audio", [None, {"input": {"transcription": {"model": "whisper-1"}}}])
async def test_options_cannot_bill_transcripts_to_another_model(server, voice, audio):
    with fails("INVALID_INPUT", "transcription_model"):
        await voice(model=server.model(provider_options={"audio": audio})).connect()


@only_openai
async def test_options_cannot_make_the_server_reply_unasked(server, voice):
    turns = {"audio": {"input": {"turn_detection": {"type": "semantic_vad", "create_response": True}}}}
    await (await voice(model=server.model(voice="marin", provider_options=turns)).connect()).close()
    audio = server.connections[0][0]["session"]["audio"]
    assert audio["input"]["turn_detection"] == {
        "type": "semantic_vad",
        "create_response": False,
        "interrupt_response": False,
    }
    assert (audio["output"]["voice"], server.path) == ("marin", "/realtime?model=gpt-realtime-2.1")


@only_gemini
async def test_gemini_is_set_up_to_transcribe_and_to_wait_for_calls(server, voice):
    await (await voice(model=server.model(voice="Kore"), tools=[recording("pay", [])]).connect()).close()
    setup = server.connections[0][0]["setup"]
    assert setup["inputAudioTranscription"] == setup["outputAudioTranscription"] == {}
    assert setup["tools"][0]["functionDeclarations"][0]["behavior"] == "BLOCKING"
    assert "Kore" in str(setup["generationConfig"]) and "sessionResumption" not in setup
    with fails("INVALID_INPUT", "tempo"):
        await voice(model=server.model(provider_options={"tempo": 1})).connect()


@only_openai
async def test_bad_use_is_refused_by_name(server, voice):
    for fields, name in (
        ({"memory": True}, "memory"),
        ({"middleware": [Middleware("m", after_model=lambda *_: None)]}, "middleware"),
        ({"middleware": [ask_user()]}, "asks the user"),
        ({"recovery": Recovery()}, "cannot resume"),
    ):
        with pytest.raises(InvalidInput, match=name):
            voice(**fields)
    with pytest.raises(InvalidInput, match="realtime model is"):
        VoiceAgent(model="anthropic:claude")
    with pytest.raises(TypeError, match="temperature"):
        RealtimeModel("openai:gpt-realtime-2.1", temperature=1)
    with pytest.raises(InvalidInput, match="only through connect"):
        await voice().run("Hi")
    with pytest.raises(InvalidInput, match="not connected"):
        await voice().connect().send_text("Hi")
    async with voice().connect() as session:
        for audio in ("text", b"odd", bytes(2 << 20)):
            with pytest.raises(InvalidInput, match="16-bit"):
                await session.send_audio(audio)
        with pytest.raises(InvalidInput, match="characters"):
            await session.send_text(" ")
    with pytest.raises(InvalidInput, match="closed"):
        await session.send_audio(bytes(2))
