"""The service inside a host's application, and when a part of it dies."""

import asyncio
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from types import SimpleNamespace

import httpx
import pytest
from fastapi import FastAPI

from annalis import Agent, InvalidInput, Runtime, Worker
from annalis.services.api import Principal, Service
from annalis.services.api.hub import Hub
from tests.http.serving import SECRET, answer, eventually, listening, serving, streamed
from tests.stage import Model, fails
from tests.test_docs import run_examples

RUN = {"agent": "a", "input": "x", "session_id": "a/b"}
OPERATOR = {"Authorization": f"Bearer {SECRET}"}


def agent_of(runtime):
    return Agent(name="a", model=Model(), runtime=runtime)


def in_process(app, base="http://host/v1", headers=OPERATOR):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app, False), base_url=base, headers=headers)


@pytest.mark.parametrize("prefix", ["/agents", "/v1", "/my%20app/v1"])
async def test_it_is_mounted_under_a_prefix_and_starts_with_its_first_request(runtime, store_path, prefix):
    service, host = Service(agent_of(runtime), token=SECRET), FastAPI()
    host.mount(prefix.replace("%20", " "), service.app)
    async with listening(host) as url, httpx.AsyncClient(base_url=f"{url}{prefix}/v1", trust_env=False) as http:
        await answer(http.get("/health"))
        await answer(http.get("/sessions"), 401)
        http.headers.update(OPERATOR)
        followed, run = await asyncio.gather(
            streamed(http, count=1, types="run.completed"), answer(http.post("/runs?wait=30", json=RUN), 202)
        )
        assert followed[0]["run_id"] == run["id"]
        assert (await answer(http.get("/sessions/a%2Fb")))["id"] == "a/b"
        assert "/v1/runs" in (await answer(http.get(f"{url}{prefix}/openapi.json")))["paths"]
    await service.__aexit__()


async def test_a_lifespan_starts_its_worker_and_ends_it(runtime, store_path):
    @asynccontextmanager
    async def lifespan(_):
        async with mounted:
            yield

    mounted, alone = (Service(agent_of(runtime), token=SECRET) for _ in range(2))
    (host := FastAPI(lifespan=lifespan)).mount("/agents", mounted.app)
    for app, service in ((host, mounted), (alone.app, alone)):
        async with app.router.lifespan_context(app):
            assert (await runtime.runs.wait(await runtime.runs.submit("a", "x"))).text == "done"
        assert not service._tasks


def test_it_serves_a_test_client_that_has_a_loop_for_each_request(store_url, store_path):
    async def ask():
        async with in_process(service.app) as http:
            return (await answer(http.post("/runs?wait=10", json=RUN), 202))["text"]

    async def close():
        async with runtime:
            pass

    service = Service(agent_of(runtime := Runtime(store_url)), token=SECRET)
    try:
        assert [asyncio.run(ask()) for _ in range(2)] == ["done", "done"]
    finally:
        asyncio.run(close())


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_host_authenticates_in_its_own_way(runtime, store_path, is_async):
    known = {
        "ann": Principal(["user"], "acme", "ann"),
        "stale": Principal(["admin"], expires_at=datetime(2020, 1, 1, tzinfo=UTC)),
        "truthy": True,
    }

    def look_up(request):
        if (name := request.headers.get("x-user")) == "broken":
            raise RuntimeError("SECRET")
        return known.get(name)

    async def look_up_later(request):
        return look_up(request)

    service = Service(agent_of(runtime), authenticate=look_up_later if is_async else look_up)
    async with service, in_process(service.app) as http:
        run = await answer(http.post("/runs?wait=30", json=RUN, headers={"X-User": "ann"}), 202)
        assert (run["tenant_id"], run["user_id"], run["text"]) == ("acme", "ann", "done")
        for name in ("nobody", "stale", "truthy"):
            await answer(http.get("/me", headers={"X-User": name}), 401)
        assert "SECRET" not in str(await answer(http.get("/me", headers={"X-User": "broken"}), 500))


@pytest.mark.parametrize("origins", [[], ["https://app.example"], ["https://app.example/"]])
async def test_only_the_named_origins_may_call_it(runtime, store_path, origins):
    async with serving(runtime, origins=origins) as served:
        for origin in ("https://app.example", "https://app.example.org"):
            plain = {"Origin": origin, "Authorization": ""}
            asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
            responses = [
                await served.http.options("/runs", headers=plain | asking),
                await served.http.get("/me", headers=plain),
                await served.http.get("/events?follow=false", headers={"Origin": origin}),
            ]
            allowed = [response.headers.get("access-control-allow-origin") for response in responses]
            assert allowed == [origin if {origin, f"{origin}/"} & {*origins} else None] * 3


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"token": "two words"},
        {"token": SECRET, "origins": "https://app.example"},
        {"token": SECRET, "limits": {"streams": 1}},
        {"token": SECRET, "authenticate": print},
        {"authenticate": "yes"},
    ],
)
async def test_bad_settings_are_refused(runtime, store_path, options):
    with pytest.raises(InvalidInput):
        Service(runtime=runtime, **options)


async def test_agents_are_not_served_from_a_store_that_is_read_only(runtime, store_url, store_path):
    await runtime.sessions.list()
    async with Runtime(store_url, read_only=True) as reading:
        with fails("STORE_READ_ONLY"):
            await Service(agent_of(reading), token=SECRET).start()


@pytest.mark.parametrize(("owner", "part"), [(Worker, "_sweep"), (Worker, "_show_presence"), (Hub, "_advance")])
async def test_the_death_of_a_part_shows_in_the_log_and_the_probes(
    runtime, store_path, monkeypatch, caplog, owner, part
):
    async def die(*_):
        raise RuntimeError("a flaw")

    monkeypatch.setattr(owner, part, die)
    async with serving(runtime, agent_of(runtime)) as served:
        await eventually(lambda: served.service.failure)
        for probe in ("/health", "/ready"):
            await answer(served.http.get(probe), 503)
    assert "a flaw" in caplog.text


async def test_a_worker_of_its_own_says_at_once_that_it_has_died(runtime, store_path, monkeypatch, caplog):
    monkeypatch.setattr(Worker, "_sweep", None)
    with pytest.raises(TypeError):
        async with Worker(agent_of(runtime)):
            await eventually(lambda: "worker has died" in caplog.text)


async def test_the_example_of_the_manual(runtime, store_path):
    async def find_account(header):
        return SimpleNamespace(company="acme", id="ann") if header == "ann" else None

    page = {"agent": agent_of(runtime), "find_account": find_account}
    app = (await run_examples("docs/http.md", None, None, **page))["app"]
    async with app.router.lifespan_context(app), in_process(app, "http://host/agents/v1") as http:
        await answer(http.post("/runs", json=RUN), 401)
        run = await answer(http.post("/runs?wait=30", json=RUN, headers={"Authorization": "ann"}), 202)
        assert (run["user_id"], run["text"]) == ("ann", "done")
