import asyncio
import sys
import threading
from functools import partial
from pathlib import Path

import pytest

from annalis import Agent, HitlInterrupt, InvalidInput, Runtime, SandboxPool, ToolContext, UnixLocalSandbox
from annalis.toolkits import CodeToolkit, DaytonaToolkit, E2BToolkit, ShellToolkit
from annalis.toolkits.sandboxes.pool import ELSEWHERE, LOST
from tests.stage import Model, call, events, fails, output_of
from tests.test_docs import run_examples
from tests.toolkits.backends import Sleeper, bubblewrap, eventually, vendors
from tests.toolkits.outside import rejected, use
from tests.toolkits.vendors import KEY

__all__ = ["vendors"]


def session(name="s", **more):
    return ToolContext(session_id=name, run_id="r", **more)


def sh(toolkit, ctx, command):
    return use(toolkit, "shell_exec", ctx, command=command)


async def printed(runtime, toolkit, command, session_id="s"):
    model = Model(call("shell_exec", command=command), "Done")
    result = await Agent(model=model, tools=[toolkit], runtime=runtime).run("Go", session_id=session_id)
    return result.tool_calls[0].output.get("stdout", "").strip()


async def test_a_command_on_the_host_waits_for_approval(runtime, tmp_path):
    async with ShellToolkit() as shell:
        agent = Agent(model=Model(call("shell_exec", command=f"touch {tmp_path}/ran")), tools=[shell], runtime=runtime)
        with pytest.raises(HitlInterrupt):
            await agent.run("Go")
    assert not (tmp_path / "ran").exists()
    assert [each.requires_approval for each in CodeToolkit()] == [True]


async def test_an_isolated_command_needs_no_approval_unless_the_host_says_so_or_gives_it_a_folder(tmp_path):
    async with ShellToolkit(bubblewrap()) as shell, CodeToolkit(shell.pool, prefix="my_") as code:
        assert [each.requires_approval for each in [*shell, *code]] == [False, False]
        assert await sh(shell, ctx := session(), "pwd | tee a") == {"exit_code": 0, "stdout": "/workspace\n"}
        assert (await use(code, "my_run", ctx, code="cat a", language="shell"))["stdout"] == "/workspace\n"
    assert [each.requires_approval for each in ShellToolkit(bubblewrap(), approval={"shell_exec": True})] == [True]
    assert [each.requires_approval for each in ShellToolkit(partial(bubblewrap(), folder=tmp_path))] == [True]


async def test_the_values_of_variables_are_hidden_wherever_output_is_cut(monkeypatch):
    monkeypatch.setenv("OURS", "inherited-0123456789")
    options = {"inherit_env": ["OURS"], "public_env": {"OPEN": "open-0123456789"}, "max_output": 1000}
    tokens = (f"given-{n}-0123456789" for n in range(9))
    async with ShellToolkit(lambda: UnixLocalSandbox(env={"T": next(tokens)}, **options), max_characters=500) as shell:
        assert (await sh(shell, ctx := session(), "echo $OURS $T $OPEN"))["stdout"] == "[key] [key] open-0123456789\n"
        assert (await sh(shell, ctx, "yes $T | head -n 40"))["stdout"] == "[key]\n" * 40
        assert "given" not in str(await sh(shell, ctx, "yes $T"))


async def test_each_tenant_user_and_session_has_its_own_files_and_parallel_calls_share_them():
    async with ShellToolkit() as shell:
        mine = session()
        await asyncio.gather(*(sh(shell, mine, f"touch {n}") for n in range(3)))
        for other in (session("t"), session(user_id="bob"), session(tenant_id="acme")):
            assert await sh(shell, other, "ls") == {"exit_code": 0}
        assert await asyncio.to_thread(asyncio.run, sh(shell, mine, "ls")) == {"exit_code": 0, "stdout": "0\n1\n2\n"}


async def test_toolkits_keep_their_own_files_and_the_model_is_told_once_of_a_loss(runtime, monkeypatch):
    async def said(toolkit, command):
        model = Model(call("shell_exec", command=command), lambda options: options.messages[-1].text)
        return (await Agent(model=model, tools=[toolkit], runtime=runtime).run("Go", session_id="s")).text

    free = partial(ShellToolkit, approval={"shell_exec": False})
    async with free() as first, free() as second:
        assert await said(first, "touch a") == '{"exit_code": 0}'
        assert await said(first, "ls") == r'{"exit_code": 0, "stdout": "a\n"}'
        assert await said(second, "ls") == f'{{"notice": "{ELSEWHERE}", "exit_code": 0}}'
        assert await said(first, "ls") == r'{"exit_code": 0, "stdout": "a\n"}'
    async with free() as first, free() as second:
        assert await said(first, "touch a") == f'{{"notice": "{LOST}", "exit_code": 0}}'
        with monkeypatch.context() as another_process:
            another_process.setattr("annalis.toolkits.sandboxes.pool._open", set())
            assert await said(second, "ls") == f'{{"notice": "{LOST}", "exit_code": 0}}'
        assert await said(second, "ls") == '{"exit_code": 0}'
        assert await said(first, "ls") == f'{{"notice": "{LOST}", "exit_code": 0}}'  # Not its stale files.


async def test_the_log_knows_of_a_sandbox_before_its_first_command_ends(runtime):
    sleeper = Sleeper()
    async with ShellToolkit(approval={"shell_exec": False}) as shell:
        agent = Agent(model=Model(call("shell_exec", command=sleeper.command), "Done"), tools=[shell], runtime=runtime)
        running = asyncio.create_task(agent.run("Go", session_id="s"))
        await eventually(sleeper.is_running)
        last = (await events(runtime, session_id="s"))[-1]
    await running
    assert (last.type, last.data.key) == ("state.changed", "sandbox.shell")


async def test_a_session_that_was_erased_does_not_get_its_files_back():
    async with ShellToolkit() as shell:
        await sh(shell, session(), "touch a")
        assert await sh(shell, session(), "ls") == {"exit_code": 0}


@pytest.mark.parametrize("store_url", ["sqlite", "postgres"], indirect=True)
async def test_an_erasure_deletes_the_files_of_that_session_alone(runtime, store_url):
    free = partial(ShellToolkit, approval={"shell_exec": False})
    async with free() as shell, free() as other, Runtime("memory://") as unrelated:
        async with Runtime(store_url) as closed:
            erased = Path(await printed(closed, shell, "touch a; pwd"))
        kept = [
            Path(await printed(runtime, shell, "pwd", await runtime.sessions.fork("s"))),
            Path(await printed(unrelated, other, "pwd")),
        ]
        await runtime.sessions.erase("s")
        assert not erased.exists()
        assert await printed(runtime, shell, "ls; touch b") == ""
        await runtime.sessions.prune(3600)
        assert await printed(runtime, shell, "ls") == "b" and all(each.exists() for each in kept)


async def test_a_sandbox_that_is_slow_to_close_holds_up_only_its_own_erasure(runtime):
    may_close = threading.Event()

    class Slow(UnixLocalSandbox):
        async def close(self):
            await asyncio.to_thread(may_close.wait, 60)
            await super().close()

    async with ShellToolkit(SandboxPool("p", Slow, max_sandboxes=1), approval={"shell_exec": False}) as shell:
        folder = Path(await printed(runtime, shell, "pwd"))
        await printed(runtime, shell, "pwd", "takes its place")
        await Agent(model=Model("ok"), runtime=runtime).run("x", session_id="other")
        await asyncio.wait([other := asyncio.create_task(runtime.sessions.erase("other"))], timeout=10)
        await asyncio.wait([own := asyncio.create_task(runtime.sessions.erase("s"))], timeout=0.5)
        waited, spared = not own.done(), other.done()
        may_close.set()
        await asyncio.gather(own, other)
        assert waited and spared and not folder.exists()


async def test_an_erasure_kills_the_command_under_way(runtime):
    sleeper = Sleeper()
    async with ShellToolkit(approval={"shell_exec": False}) as shell:
        folder = Path(await printed(runtime, shell, "pwd"))
        running = asyncio.create_task(printed(runtime, shell, sleeper.command))
        await eventually(sleeper.is_running)
        await runtime.sessions.erase("s")
        assert not folder.exists()
        with fails("ABORTED"):
            await running
        await eventually(lambda: not sleeper.is_running())


@pytest.mark.parametrize("store_url", ["sqlite", "postgres"], indirect=True)
async def test_an_erasure_by_another_process_hides_the_files_and_then_deletes_them(runtime, store_url, monkeypatch):
    async def erase():
        command = ["-m", "annalis.services.cli", "erase", "s", "--yes", "--store", store_url]
        assert await (await asyncio.create_subprocess_exec(sys.executable, *command)).wait() == 0

    for seconds in (3600, 0.05):
        monkeypatch.setattr("annalis.toolkits.sandboxes.pool._LOOK_SECONDS", seconds)
        async with ShellToolkit(approval={"shell_exec": False}) as shell:
            folder = Path(await printed(runtime, shell, "touch a; pwd"))
            await erase()
            if seconds == 3600:
                assert await printed(runtime, shell, "ls") == ""
            await eventually(lambda folder=folder: not folder.exists())


async def test_a_given_folder_is_not_said_to_be_lost_and_a_deleted_workspace_is(tmp_path):
    async with ShellToolkit(partial(UnixLocalSandbox, folder=tmp_path)) as shell:
        await sh(shell, ctx := session(), "echo hi > a")
        await shell.close()
        assert await sh(shell, ctx, "cat a") == {"exit_code": 0, "stdout": "hi\n"}
    async with ShellToolkit() as shell:
        await sh(shell, ctx := session(), 'rmdir "$PWD"')
        assert await sh(shell, ctx, "ls") == {"notice": LOST, "exit_code": 0}


async def test_an_idle_sandbox_is_closed_and_a_busy_one_is_not():
    async with ShellToolkit(SandboxPool("work", idle_timeout=0.02)) as shell:
        folder = Path((await sh(shell, ctx := session(), "sleep 0.1; touch a && pwd"))["stdout"].strip())
        await eventually(lambda: not folder.exists())
        assert (await sh(shell, ctx, "true"))["notice"] == LOST


async def test_a_full_pool_closes_the_longest_idle_and_refuses_if_all_are_busy():
    sleeper, (a, b, c) = Sleeper(), map(session, "abc")
    async with ShellToolkit(SandboxPool("work", max_sandboxes=2)) as shell:
        assert [("notice" in await sh(shell, ctx, "true")) for ctx in (a, b, a, c, a, b)] == [False] * 5 + [True]
        busy = [asyncio.create_task(sh(shell, ctx, sleeper.command)) for ctx in (a, b)]
        await eventually(sleeper.is_running)
        with rejected("All 2 sandboxes are busy"):
            await sh(shell, c, "true")
        for task in busy:
            task.cancel()
        await asyncio.wait(busy)
        await eventually(lambda: not sleeper.is_running())


def test_a_script_that_never_closes_its_toolkit_leaves_nothing():
    source = """
        import asyncio
        from annalis.toolkits import ShellToolkit
        from tests.toolkits.outside import use
        print(asyncio.run(use(ShellToolkit(), "shell_exec", command="pwd"))["stdout"].strip(), end="")
    """
    assert (folder := Path(output_of(source))).name == "workspace" and not folder.parent.exists()


async def test_long_output_keeps_both_ends_and_a_kill_is_explained():
    async with CodeToolkit(partial(UnixLocalSandbox, max_output=10_000), max_characters=1000) as code:
        result = await use(code, "code_run", code="print('a' + '.' * 5000 + 'z'); 1 / 0")
        assert result["stdout"].startswith("a.") and result["stdout"].endswith(".z\n") and "cut]" in result["stdout"]
        assert result["exit_code"] == 1 and "ZeroDivisionError" in result["stderr"]
        assert "more than 10,000 bytes" in (await use(code, "code_run", code="yes", language="shell"))["stopped"]


def test_one_sandbox_for_all_sessions_is_refused():
    one = UnixLocalSandbox()
    for sandbox in (one, lambda: one, "unix-local"):
        with pytest.raises(InvalidInput, match="a new one for each session"):
            ShellToolkit(sandbox)


@pytest.mark.parametrize("kind", [E2BToolkit, DaytonaToolkit])
async def test_hosted_tools_work_on_one_sandbox_and_say_when_it_has_expired(kind, vendors):
    ctx = session()
    async with kind(max_characters=400, env={"T": "token-0123456789"}) as toolkit:

        def do(action, **args):
            return use(toolkit, kind.prefix + action, ctx, **args)

        assert not any(each.requires_approval for each in toolkit) and not vendors.created
        assert await do("write_file", path="d/a", content="é" * 201) == {"path": "d/a", "bytes": 402}
        assert await do("read_file", path="d/a") == {"next_offset": 200, "content": "é" * 200}
        assert await do("read_file", path="d/a", offset=200) == {"content": "é"}
        assert await do("run", code="import os; print(os.listdir('d'))") == {"exit_code": 0, "stdout": "['a']\n"}
        assert await do("shell", command=f"echo {KEY} $T | tee t") == {"exit_code": 0, "stdout": "[key] [key]\n"}
        assert await do("read_file", path="t", offset=7) == {"content": "key]\n"}
        vendors.alive.clear()
        with rejected("is gone, with all of its files.*'d/a' does not exist"):
            await do("read_file", path="d/a")
        assert await do("shell", command="ls") == {"exit_code": 0}
    assert len(vendors.created) == 2 and not vendors.alive


async def test_the_manuals_examples():
    names = await run_examples("docs/sandboxes.md", None, None, __name__="__main__")
    assert (names["result"].stdout, names["lines"].stdout.strip()) == ("3\n", "2")
    assert await use([names["count_matches"]], "count_matches", pattern="a+", text="a aa") == 2
