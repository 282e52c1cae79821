import random
import signal
import stat
import time
from datetime import UTC, datetime, timedelta

import pytest

from annalis import ALL_TENANTS, Agent, ChatMessage, Runtime, ToolContext, tool
from tests.stage import Model, call, events, fails, output_of, python, said, types


async def test_events_pass_every_filter(runtime):
    agent = Agent(model=Model(), runtime=runtime)
    first = await agent.run("x", session_id="a")
    await agent.run("x", session_id="ab")
    await agent.run("x", session_id="a")
    await agent.run("x", session_id="a", tenant_id="default2")
    everything = await events(runtime, tenant_id=ALL_TENANTS)
    ours, cut = [event for event in everything if event.tenant_id == "default"], everything[15]

    assert [event.position for event in everything] == list(range(1, len(everything) + 1))
    for filters, wanted in [
        ({}, lambda e: True),
        ({"session_id": "a"}, lambda e: e.session_id == "a"),
        ({"session_id": "a", "after": 3}, lambda e: e.session_id == "a" and e.position > 3),
        ({"run_id": first.run_id}, lambda e: e.run_id == first.run_id),
        ({"types": ["message.*", "run.started"]}, lambda e: e.type.startswith(("message.", "run.started"))),
        ({"types": "run.completed", "after": cut.position}, lambda e: e.type == "run.completed" and e.position > 16),
        ({"since": cut.time}, lambda e: e.time >= cut.time),
        ({"until": cut.time}, lambda e: e.time < cut.time),
    ]:
        assert await events(runtime, **filters) == list(filter(wanted, ours)) != []
    assert {event.tenant_id for event in await events(runtime, "a", tenant_id=ALL_TENANTS)} == {"default", "default2"}
    with fails("INVALID_INPUT", "no position"):
        await events(runtime, after=10_000)


async def test_following_ends_at_until(runtime):
    await runtime.emit("a", session_id="s")
    assert await types(runtime, follow=True, until=datetime.now(UTC) + timedelta(seconds=0.05)) == ["a"]


async def test_users_record_their_own_events(runtime):
    @tool
    async def pay(ctx: ToolContext) -> str:
        await ctx.emit("billing.charged", {"cents": 5})
        return str(await types(runtime, types="billing.*"))

    @tool
    def note(ctx: ToolContext) -> None:
        ctx.emit("billing.noted")

    result = await Agent(model=Model([call("pay"), call("note")], "ok"), tools=[pay, note], runtime=runtime).run("x")
    await runtime.emit("billing.closed", {"pdf": b"\xff"}, session_id=result.session_id, actor="cron")
    assert result.tool_calls[0].output == "['billing.charged']"
    assert [(e.data, e.run_id, e.actor) for e in await events(runtime, types="billing.*")] == [
        ({"cents": 5}, result.run_id, None),
        ({}, result.run_id, None),
        ({"pdf": b"\xff"}, None, "cron"),
    ]


@pytest.mark.parametrize(("kind", "data"), [("approval.decided", {}), ("a b", {}), ("a.>", {}), ("a", [1])])
async def test_users_cannot_forge_our_events_or_break_a_subject(runtime, kind, data):
    with fails("INVALID_INPUT"):
        await runtime.emit(kind, data, session_id="s")


async def test_appended_messages_must_make_a_valid_request(runtime):
    asked = {"role": "assistant", "content": [{"type": "tool_call", "id": "c", "name": "t"}]}
    answer = ChatMessage(role="tool", content="ok", tool_call_id="c")
    for broken in ([asked], [answer], [{"role": "robot", "content": "x"}], "hello"):
        with fails("INVALID_INPUT"):
            await runtime.sessions.append("s", broken)
    await runtime.sessions.append("s", [{"role": "user", "content": "hi"}, asked, answer])
    assert len((await Agent(model=Model(), runtime=runtime).run("x", session_id="s")).messages) == 6


async def test_the_default_runtime_serves_loops_and_threads_and_needs_no_closing(tmp_path):
    output = output_of(
        """
        import asyncio
        from concurrent.futures import ThreadPoolExecutor
        from annalis import Agent, MockModelProvider

        agent = Agent(model=MockModelProvider())
        agent.run_sync("script", session_id="s")
        asyncio.run(agent.run("loop", session_id="s"))

        async def notebook():
            agent.run_sync("notebook", session_id="s")

        asyncio.run(notebook())
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda n: agent.run_sync(f"thread {n}", session_id="s"), range(12)))
        print(sorted({"openai", "anthropic", "google", "nats", "rich", "cyclopts", "asyncpg"} & set(sys.modules)))
        """,
        cwd=tmp_path,
    )
    folder = tmp_path / ".annalis"
    assert output == "[]\n"
    assert (stat.S_IMODE(folder.stat().st_mode), (folder / ".gitignore").read_text()) == (0o700, "*\n")
    async with Runtime(f"sqlite:///{folder}/events.db") as runtime:
        assert [role for role, _ in await said(runtime, "s")] == ["user", "assistant"] * 15


async def test_a_forked_child_loses_nothing_when_its_parent_closes(store_url):
    output_of(
        """
        import asyncio, os, warnings
        from annalis import *
        from tests.stage import Model, call

        warnings.simplefilter("ignore", DeprecationWarning)
        runtime = Runtime(sys.argv[1])
        agent = Agent(model=Model(call("t"), "ok"), tools=[tool(lambda: 1, name="t")], runtime=runtime)
        agent.run_sync("parent", session_id="s")
        (started, has_started), (closed, has_closed) = os.pipe(), os.pipe()
        if child := os.fork():
            os.read(started, 1)
            asyncio.run(runtime.close())
            os.write(has_closed, b"x")
            sys.exit(os.waitpid(child, 0)[1])
        agent.run_sync("child 1", session_id="s")
        os.write(has_started, b"x")
        os.read(closed, 1)
        agent.run_sync("child 2", session_id="s")
        os._exit(0)
        """,
        store_url,
    )
    async with Runtime(store_url) as runtime:
        assert [text for role, text in await said(runtime, "s") if role == "user"] == ["parent", "child 1", "child 2"]


async def test_processes_create_one_store_and_take_turns_on_one_session(store_url):
    source = """
        from annalis import *
        agent = Agent(model=MockModelProvider(), runtime=Runtime(sys.argv[1]))
        for n in range(10):
            agent.run_sync(f"{sys.argv[2]} {n}", session_id="s")
    """
    for process in [python(source, store_url, name) for name in "abc"]:
        assert (process.communicate()[0], process.returncode) == ("", 0)
    async with Runtime(store_url) as runtime:
        transcript = await said(runtime, "s")
        assert [role for role, _ in transcript] == ["user", "assistant"] * 30
        assert len({text for role, text in transcript if role == "user"}) == 30


async def test_a_tool_that_blocks_its_loop_keeps_the_lease(store_url, runtime):
    source = """
        import time
        from annalis import *
        from tests.stage import Model, call

        @tool
        async def block() -> str:
            print("blocking", flush=True)
            time.sleep(2.5)
            return "survived"

        runtime = Runtime(sys.argv[1], lease_seconds=1)
        Agent(model=Model(call("block"), "ok"), tools=[block], runtime=runtime).run_sync("x", session_id="s")
    """
    with python(source, store_url) as process:
        process.stdout.readline()
        assert (await Agent(model=Model(), runtime=runtime).resume("s")).tool_calls[0].output == "survived"


async def test_ctrl_c_cancels_the_run(store_url, runtime):
    source = """
        import asyncio
        from annalis import *
        from tests.stage import Model

        async def hang(options):
            print("asking", flush=True)
            await asyncio.sleep(60)

        Agent(model=Model(hang), runtime=Runtime(sys.argv[1])).run_sync("x")
    """
    with python(source, store_url) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in process.communicate()[0]
    assert [run.status for run in await runtime.runs.list()] == ["cancelled"]


PAYER = """
    import asyncio, itertools, os
    from annalis import *
    from tests.stage import Model, call

    url, ledger, last = sys.argv[1], os.open(sys.argv[2], os.O_WRONLY | os.O_APPEND), int(sys.argv[3])

    @tool(effect="external")
    async def pay(n: int, ctx: ToolContext) -> str:
        os.write(ledger, f"{ctx.run_id}/{n}\\n".encode())
        await asyncio.sleep(0.001)
        return "paid"

    async def serve(agent, session):
        for number in range(last):
            while True:
                try:
                    await agent.run("pay", session_id=session, run_id=f"{session}{number}")
                    break
                except OutcomeUnknown as doubt:
                    [unknown] = doubt.calls
                    with open(sys.argv[2]) as lines:
                        paid = f"{unknown.run_id}/{unknown.args['n']}\\n" in lines
                    await agent.runtime.runs.reconcile(unknown.id, "done" if paid else "retry")

    async def main():
        async with Runtime(url, lease_seconds=0.3) as runtime:
            model = Model([call("pay", n=0), call("pay", n=1)], call("pay", n=2), "ok")
            agent = Agent(model=model, tools=[pay], runtime=runtime)
            await asyncio.gather(*(serve(agent, session) for session in "abc"))

    asyncio.run(main())
"""


async def test_real_processes_killed_at_random_pay_exactly_once(store_url, tmp_path):
    ledger, dice, runs = tmp_path / "ledger", random.Random(7), 30
    ledger.touch()
    for _ in range(8):
        paid = ledger.stat().st_size
        with python(PAYER, store_url, ledger, runs) as process:
            while ledger.stat().st_size < paid + 30 and process.poll() is None:
                time.sleep(0.001)
            time.sleep(dice.uniform(0, 0.01))
            process.kill()
            assert process.communicate()[0] == ""
    output_of(PAYER, store_url, ledger, runs)

    owed = [f"{session}{number}/{n}" for session in "abc" for number in range(runs) for n in range(3)]
    assert sorted(ledger.read_text().split()) == sorted(owed)
    async with Runtime(store_url) as runtime:
        assert await runtime.verify()
        assert {run.status for run in await runtime.runs.list()} == {"completed"}
        assert await events(runtime, types="tool.reconciled")
