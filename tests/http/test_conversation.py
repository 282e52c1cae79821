"""What a chat needs: the status of runs, questions, queued input, and requests that are safe to repeat."""

import asyncio

from annalis import Agent, ask_user
from annalis.workflows import SignalStep, Workflow
from tests.http.serving import answer, serving, streamed
from tests.http.test_access import agent_of
from tests.stage import Gate, Model, call, events


def asker(runtime):
    ask = call("ask_user", question="Which size?")
    model = Model(lambda options: "Ordered." if options.messages[-1].text == "Large" else ask)
    return Agent(name="a", model=model, middleware=[ask_user()], runtime=runtime)


async def start(served, headers=None, agent="a", input="Hi", wait=30, status=202, **body):
    body = {"agent": agent, "input": input, "session_id": "s", **body}
    return await answer(served.http.post(f"/runs?wait={wait}", json=body, headers=headers), status)


async def test_an_end_user_is_told_the_status_of_a_run_and_no_more(runtime):
    async with serving(runtime, asker(runtime), agent_of(runtime, "failing", ValueError("SECRET"))) as served:
        ann = served.headers(["user"], user_id="ann")
        live = asyncio.create_task(streamed(served.http, ann, 3, types="run.suspended,run.cancelled,run.failed"))
        run = await start(served, ann)
        await answer(served.http.post(f"/runs/{run['id']}/cancel", json={"reason": "SECRET"}))
        await start(served, ann, "failing")
        assert [(event["type"], event["data"], event["actor"]) for event in await live] == [
            ("run.suspended", {"reason": "question"}, None),
            ("run.cancelled", {}, None),
            ("run.failed", {"code": "MODEL_ERROR"}, None),
        ]
        assert "SECRET" not in str(await streamed(served.http, ann))
        assert "SECRET" in str(await streamed(served.http, types="run.cancelled"))


async def test_the_history_keeps_a_question_in_a_fork_too_until_it_is_erased(runtime):
    async with serving(runtime, asker(runtime)) as served:
        http, ann = served.http, served.headers(["user"], user_id="ann")
        await start(served, ann)
        await start(served, ann, input="Large")
        for session in ("s", await runtime.sessions.fork("s")):
            for route, field in (("messages", "items"), ("snapshot", "messages")):
                said = (await answer(http.get(f"/sessions/{session}/{route}", headers=ann)))[field]
                assert [each["content"] for each in said] == ["Hi", "Which size?", "Large", "Ordered."]
        assert list((await answer(http.get("/sessions/s/snapshot")))["questions"].values()) == ["Which size?"]
        assert (await answer(http.get("/sessions/s/snapshot?at=1")))["questions"] == {}
        await runtime.sessions.erase("s")
        for each in ("s", session):
            assert "Which size?" not in str(await answer(http.get(f"/sessions/{each}/snapshot")))


async def test_a_snapshot_has_the_input_that_waits_its_turn(runtime):
    async with serving(runtime, agent_of(runtime, "a", call("refund", card="1"))) as served:
        ann = served.headers(["user"], user_id="ann")
        await start(served, ann)
        await start(served, ann, input="And this")
        snapshot = await answer(served.http.get("/sessions/s/snapshot", headers=ann))
    assert [[each["content"] for each in snapshot[part]] for part in ("messages", "queued")] == [["Hi"], ["And this"]]


async def test_steering_with_one_key_adds_one_input(runtime):
    gate = Gate()
    async with serving(runtime, agent_of(runtime, "a", gate, "done")) as served:

        async def steer(run, key, status=200):
            request = served.http.post(
                f"/runs/{run['id']}/steer", json={"input": key}, headers={"Idempotency-Key": key}
            )
            return (await answer(request, status)).get("steer_id")

        run = await start(served, {"Idempotency-Key": "k"}, wait=0)
        await gate.reached.wait()
        first, again = await asyncio.gather(steer(run, "k"), steer(run, "k"))
        second = await steer(run, "l")
        gate.opened.set()
        await runtime.runs.wait(run["id"])
        assert first == again == await steer(run, "k")
        await steer(run, "late", 409)
        await steer(await start(served), "k", 409)
    steered = [(each.data.steer_id, each.data.input) for each in await events(runtime, "s", types="run.steered")]
    assert steered == [(first, "k"), (second, "l")]


async def test_a_signal_with_one_key_is_sent_once(runtime):
    async with serving(runtime, Workflow("a", [SignalStep("go")], runtime=runtime)) as served:
        path, key = f"/runs/{(await start(served))['id']}/signals?wait=30", {"Idempotency-Key": "k"}
        for _ in range(2):
            assert (await answer(served.http.post(path, json={"name": "go"}, headers=key), 202))[
                "status"
            ] == "completed"
        await answer(served.http.post(path, json={"name": "stop"}, headers=key), 409)
    assert len(await events(runtime, "s", types="run.signalled")) == 1


async def test_the_key_of_a_run_without_a_user_is_not_one_users(runtime):
    async with serving(runtime, asker(runtime)) as served:
        await start(served, {"Idempotency-Key": "k"})
        await start(served, {"Idempotency-Key": "k"}, status=409, user_id="zed")
        answered = await start(served, {"Idempotency-Key": "l"}, input="Large", user_id="zed")
        assert answered["text"] == "Ordered."


async def test_ids_that_a_url_cannot_hold_are_refused(runtime):
    async with serving(runtime, asker(runtime)) as served:
        for dots in (".", ".."):
            await start(served, status=422, session_id=dots)
            await start(served, status=422, user_id=dots)
            messages = {"messages": [{"role": "user", "content": "x"}]}
            await answer(served.http.post(f"/sessions/{dots.replace('.', '%2E')}/messages", json=messages), 422)
    assert await events(runtime) == []
