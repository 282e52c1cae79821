"""Runs, lists, odd input and limits."""

import asyncio
import json
from urllib.parse import quote

import pytest

from annalis import Agent, InvalidInput, RunSuspended, Runtime, tool
from annalis.services.api import Limits
from tests.http.serving import SECRET, answer, serving, streamed
from tests.stage import Gate, Model, call, events, recording

JSON = {"Content-Type": "application/json"}
RUN = {"agent": "a", "input": "x"}


def asking(runtime, effects, *later, name="a"):
    tools = [recording("refund", effects, requires_approval=True)]
    return Agent(name=name, model=Model(call("refund", n=1), *later or ["done"]), tools=tools, runtime=runtime)


async def suspended(agent, session="s", **options):
    with pytest.raises(RunSuspended) as pause:
        await agent.run("x", session_id=session, **options)
    return pause.value


async def test_a_run_is_approved_with_other_arguments_and_goes_on_by_itself(runtime):
    async with serving(runtime, asking(runtime, effects := [])) as served:
        http = served.http
        run = await answer(http.post("/runs?wait=30", json=RUN), 202)
        (pending,) = (await answer(http.get("/approvals")))["items"]
        assert run["pending"] == [pending] and pending["args"] == {"n": 1}
        for _ in range(2):
            await answer(http.post(f"/approvals/{pending['id']}/approve", json={"args": {"n": 2}}))
        await answer(http.post(f"/approvals/{pending['id']}/deny"), 409)
        assert (await answer(http.get(f"/runs/{run['id']}?wait=30")))["text"] == "done"
        assert effects == [("refund", 2)]
        assert (await answer(http.get(f"/sessions/{run['session_id']}/verification")))["ok"]
        await answer(http.delete(f"/sessions/{run['session_id']}"))
        assert (await answer(http.get(f"/runs/{run['id']}")))["text"] is None


async def test_a_run_is_steered_and_cancelled(runtime, store_path):
    gate = Gate()
    async with serving(runtime, Agent(name="a", model=Model(gate), runtime=runtime)) as served:
        path = "/runs/" + (await answer(served.http.post("/runs", json=RUN), 202))["id"]
        await gate.reached.wait()
        await answer(served.http.post(f"{path}/steer", json={"input": "more"}))
        assert (await answer(served.http.post(f"{path}/cancel?wait=30")))["status"] == "cancelled"
        await answer(served.http.post(f"{path}/steer", json={"input": "more"}), 409)


async def test_one_key_sent_at_once_to_two_servers_is_one_run(runtime, elsewhere):
    async with serving(runtime, asking(runtime, [])) as one, serving(elsewhere, asking(elsewhere, [])) as other:
        posts = [each.http.post("/runs", json=RUN, headers={"Idempotency-Key": "k"}) for each in [one, other] * 4]
        runs = await asyncio.gather(*(answer(post, 202) for post in posts))
    assert {run["id"] for run in runs} == {run.id for run in await runtime.runs.list()} == {runs[0]["id"]}


async def test_a_run_that_another_program_began_is_resumed(runtime, elsewhere, store_path):
    pause = await suspended(asking(elsewhere, []))
    foreign = await suspended(asking(elsewhere, [], name="b"), "t")
    async with serving(runtime, asking(runtime, effects := [])) as served:
        await answer(served.http.post(f"/runs/{foreign.run_id}/resume"), 409)
        await answer(served.http.post(f"/approvals/{pause.requests[0].id}/approve"))
        run = await answer(served.http.post(f"/runs/{pause.run_id}/resume?wait=30"), 202)
        assert (run["text"], effects) == ("done", [("refund", 1)])


async def test_a_resumed_run_gets_its_grace_when_the_service_stops(runtime, elsewhere, store_path):
    pause, gate = await suspended(asking(elsewhere, [])), Gate()
    await runtime.approvals.approve(pause.requests[0].id)
    async with serving(runtime, asking(runtime, [], gate), grace_seconds=30) as served:
        waiting = asyncio.create_task(answer(served.http.post(f"/runs/{pause.run_id}/resume?wait=300"), 202))
        await gate.reached.wait()
        served.service.stop()
        assert (await waiting)["status"] == "running"
        asyncio.get_running_loop().call_later(0.5, gate.opened.set)
    assert (await runtime.runs.get(pause.run_id)).status == "completed"


async def test_an_end_user_cannot_release_a_held_run_by_any_run_of_its_session(runtime, store_path):
    agent = asking(runtime, effects := [])
    front = await suspended(agent, user_id="ann")
    await suspended(agent, user_id="ann")
    await runtime.approvals.approve(front.requests[0].id)
    await runtime.restored()
    async with serving(runtime, agent) as served:
        runs = await runtime.runs.list()
        assert len(runs) == 2
        for run in runs:
            await answer(
                served.http.post(f"/runs/{run.id}/resume", headers=served.headers(["user"], user_id="ann")), 409
            )
        assert (await runtime.runs.get(front.run_id)).detail == "restored"
        run = await answer(served.http.post(f"/runs/{front.run_id}/resume?wait=30"), 202)
        assert (run["detail"], effects) == ("outcome_unknown", [])


async def test_pages_have_no_gap_and_no_repeat(runtime):
    @tool
    async def pay() -> str:
        raise TimeoutError

    doubting = Agent(model=Model(call("pay")), tools=[pay], runtime=runtime)
    for n in range(6):
        await suspended(asking(runtime, []), f"s{n}", tenant_id=f"t{n % 2}")
        await suspended(doubting, f"d{n}", tenant_id=f"t{n % 2}")
    await runtime.sessions.append("long", [{"role": "user", "content": str(n)} for n in range(6)])
    counts = {
        "sessions": 13,
        "runs": 12,
        "charges": 12,
        "approvals": 6,
        "uncertain-calls": 6,
        "sessions/long/messages": 6,
    }
    async with serving(runtime) as served:
        for path, count in counts.items():
            whole = await answer(served.http.get(f"/{path}"))
            assert (len(whole["items"]), whole["next"]) == (count, None)
            for limit in (1, 3, 5):
                pages = [await answer(served.http.get(f"/{path}", params={"limit": limit}))]
                while cursor := pages[-1]["next"]:
                    pages.append(await answer(served.http.get(f"/{path}", params={"limit": limit, "cursor": cursor})))
                assert [item for page in pages for item in page["items"]] == whole["items"] and pages[-1]["items"]


async def test_any_id_can_be_named_in_a_path(runtime):
    names = ["a/b", "a%2Fb", "100%", "%25", "a b?#", "é😀", "/", "x/messages", "a\nb", "'; --", "...", "x" * 256]
    async with serving(runtime, Agent(name="a", model=Model(), runtime=runtime)) as served:
        for name in names:
            body, part = RUN | {"session_id": name, "user_id": name}, quote(name, safe="").replace(".", "%2E")
            await answer(served.http.post("/runs?wait=30", json=body), 202)
            assert (await answer(served.http.get(f"/sessions/{part}")))["id"] == name
            assert {event["session_id"] for event in await streamed(served.http, session_id=name)} == {name}
            erased = await answer(served.http.delete(f"/users/{part}?tenant=default"))
            assert [each["id"] for each in erased["sessions"]] == [name]


async def test_ids_that_cannot_be_stored_are_refused(runtime):
    async with serving(runtime, Agent(name="a", model=Model(), runtime=runtime)) as served:
        http = served.http
        for name in ("a\0b", "\ud800", "", "x" * 257):
            for field in ("session_id", "user_id"):
                await answer(http.post("/runs", content=json.dumps(RUN | {field: name}), headers=JSON), 422)
        queries = (
            "sessions?search sessions?tenant runs?user_id events?run_id costs?agent charges?cursor approvals?run_id"
        )
        for path in ("sessions/", "runs/", *(f"{query}=" for query in queries.split())):
            await answer(http.get(f"/{path}a%00b"), 422)
        await answer(http.get("/sessions/%ED%A0%80"), 404)
        assert not await events(runtime)


async def test_odd_content_is_read_back_by_every_route(runtime):
    odd = "a\0\ud800\u2028\n\ndata: b"

    @tool(requires_approval=True)
    async def send(text: str, size: float) -> str:
        return text

    model = Model(call("send", text=odd, size=float("inf")), odd)
    agent = Agent(name="a", model=model, tools=[send], state={"k": [odd, b"\xff"]}, runtime=runtime)
    async with serving(runtime, agent) as served:
        http = served.http

        def post(path, body, status=200):
            return answer(http.post(path, content=json.dumps(body), headers=JSON), status)

        run = await post("/runs?wait=30", {"agent": "a", "input": odd, "session_id": "s"}, 202)
        (pending,) = (await answer(http.get("/approvals")))["items"]
        await post(f"/runs/{run['id']}/steer", {"input": [{"type": "text", "text": odd}]})
        await post(f"/approvals/{pending['id']}/deny", {"reason": odd})
        await answer(http.get(f"/runs/{run['id']}?wait=30"))
        await post(f"/runs/{run['id']}/cancel?wait=30", {"reason": odd})
        await post("/sessions/s/messages", {"messages": [{"role": "user", "content": odd}]}, 204)
        for part in ("snapshot", "request", "verification"):
            await answer(http.get(f"/sessions/s/{part}"))
        said = (await answer(http.get("/sessions/s/messages")))["items"]
        assert said[0]["content"] == said[-1]["content"] == odd.replace("\ud800", "\ufffd")
        assert (await streamed(http, types="run.queued"))[0]["data"]["input"] == odd


@pytest.mark.parametrize("depth", [200, 600, 100_000])
async def test_deep_nesting_is_refused(runtime, store_path, depth):
    pause = await suspended(agent := asking(runtime, []))
    value = "[" * depth + "]" * depth
    bodies = {
        "/runs": f'{{"agent":"a","input":[{{"type":"non_standard","value":{value}}}]}}',
        f"/approvals/{pause.requests[0].id}/approve": f'{{"args":{{"n":{value}}}}}',
    }
    async with serving(runtime, agent) as served:
        for path, body in bodies.items():
            assert (await served.http.post(path, content=body, headers=JSON)).status_code in (400, 422)


async def test_a_large_body_is_refused_with_or_without_its_length(runtime, store_path):
    async def pieces(body):
        for start in range(0, len(body), 100):
            yield body[start : start + 100]

    async with serving(runtime, limits=Limits(body_bytes=1000)) as served:
        for size, status in ((1001, 413), (1000, 204)):
            body = b'{"messages":[{"role":"user","content":"x"}]}'.ljust(size)
            for content in (body, pieces(body)):
                await answer(served.http.post("/sessions/s/messages", content=content, headers=JSON), status)
        assert len(await events(runtime)) == 2
        reader, writer = await asyncio.open_connection("127.0.0.1", served.http.base_url.port)
        head = f"Host: h\r\nAuthorization: Bearer {SECRET}\r\nContent-Length: 9999999999"
        writer.write(f"POST /v1/runs HTTP/1.1\r\n{head}\r\n\r\n".encode())
        assert b" 413 " in await reader.readline()
        writer.close()


async def test_each_caller_has_a_rate_of_its_own(runtime, store_path):
    async with serving(runtime, limits=Limits(requests_per_second=0.001, user_requests_per_second=0.001)) as served:
        callers = [(["admin"], "t"), (["user"], "t", "admin"), (["user"], "t", "ann"), (["user"], "u", "ann")]
        for who in callers:
            await answer(served.http.get("/me", headers=served.headers(*who)))
            refused = await served.http.get("/me", headers=served.headers(*who))
            assert (refused.status_code, refused.json()["retryable"]) == (429, True)
            assert 900 < int(refused.headers["retry-after"]) <= 1000
            await answer(served.http.get("/health", headers=served.headers(*who)))


@pytest.mark.parametrize("name", list(vars(Limits())))
def test_limits_must_be_positive_numbers(name):
    for value in (0, -1, float("nan"), "5", None, True):
        with pytest.raises(InvalidInput, match=name):
            Limits(**{name: value})


async def test_a_store_that_is_read_only_is_read_and_never_changed(runtime, store_url):
    pause = await suspended(asking(runtime, []))
    before = await events(runtime)
    async with Runtime(store_url, read_only=True) as reading, serving(reading) as served:
        http = served.http
        for path in ("sessions", "runs", f"runs/{pause.run_id}", "approvals", "costs", "status", "sessions/s/snapshot"):
            await answer(http.get(f"/{path}"))
        changes = [f"approvals/{pause.requests[0].id}/approve", f"runs/{pause.run_id}/cancel", "sessions/s/forks"]
        for path in (*changes, "projections/runs/rebuild"):
            await answer(http.post(f"/{path}"), 403)
        await answer(http.delete("/sessions/s"), 403)
        assert len(await streamed(http)) == len(before)
    assert await events(runtime) == before
