"""What `runtime.runs` and `runtime.sessions` do for workflows and child runs."""

import asyncio
from types import MappingProxyType

import pytest

from annalis import (
    Agent,
    FunctionStep,
    InvalidInput,
    SessionManager,
    SignalRequired,
    SignalStep,
    ToolContext,
    UserInputRequired,
    Worker,
    Workflow,
    ask_user,
    tool,
)
from tests.stage import Model, call, events, fails
from tests.trees.cast import last_input, relay


async def test_a_repeated_request_is_one_signal(runtime, elsewhere):
    flow = Workflow("w", [SignalStep("first", signal="go"), SignalStep("second", signal="go")], runtime=runtime)
    with pytest.raises(SignalRequired):
        await flow.run(run_id="r")
    copies = [(runtime, {"a": 1, "b": 2}), (elsewhere, {"b": 2, "a": 1})] * 2
    await asyncio.gather(*(each.runs.signal("r", "go", data, request_id="one") for each, data in copies))
    with pytest.raises(SignalRequired):
        await flow.resume()
    other = await runtime.runs.submit("w", "x")
    for changed in (("r", "go", 2), ("r", "stop", copies[0][1]), (other, "go", copies[0][1])):
        with fails("CONFLICT", "another request"):
            await runtime.runs.signal(*changed, request_id="one")
    await runtime.runs.signal("r", "go", 2, request_id="two")
    assert (await flow.resume()).state["second_output"] == 2
    await elsewhere.runs.signal("r", "go", 2, request_id="two")  # The run has ended, and this is still no error.
    assert len(await events(runtime, types="run.signalled")) == 2


async def test_a_workflow_is_submitted_with_a_mapping(runtime):
    flow = Workflow("w", [FunctionStep("double", lambda state: {"output": state["input"]["n"] * 2})], runtime=runtime)
    async with Worker(flow):
        for given in ({"n": "é"}, MappingProxyType({"n": "é"})):
            assert (await runtime.runs.wait(await runtime.runs.submit("w", given))).text == "éé"
    with pytest.raises(InvalidInput):
        await runtime.runs.submit("w", {"n": object()})


async def test_a_childs_session_is_neither_forked_nor_added_to(runtime):
    def reply(asked):
        return "done" if any(each.role == "tool" for each in asked.messages) else call("ask_user", question="Which?")

    asker = {"name": "b", "model": Model(reply), "middleware": [ask_user()]}
    root = relay("a", Agent(**asker), runtime=runtime)
    with pytest.raises(UserInputRequired) as pause:
        await root.run("secret", session_id="s")
    (child,) = await runtime.runs.list(parent_run_id=pause.value.run_id)
    squatter = Agent(**asker, session_manager=SessionManager(session_id=child.id), runtime=runtime)

    async def all_are_refused():
        before = await events(runtime)
        for attempt in (
            lambda: runtime.sessions.fork(child.id),
            lambda: runtime.sessions.fork(child.id, 1),
            lambda: squatter.branch("copy"),
            lambda: squatter.edit_message(1, "x"),
            lambda: squatter.run("x"),
            lambda: runtime.runs.submit("b", "x", session_id=child.id),
            lambda: runtime.runs.submit("other", "x", session_id=child.id, on_busy="cancel"),
            lambda: runtime.sessions.append(child.id, [{"role": "user", "content": "x"}]),
        ):
            with fails("CONFLICT", "is a child run's.*root, 's'"):
                await attempt()
        assert await events(runtime) == before

    await all_are_refused()
    assert (await root.run("red", session_id="s", on_busy="reject")).text == "a: done"
    await all_are_refused()
    assert await runtime.sessions.fork("s")


async def test_a_childs_own_tool_appends_to_its_session(runtime):
    @tool
    async def remind(ctx: ToolContext) -> None:
        await runtime.sessions.append(ctx.session_id, [{"role": "user", "content": "Be brief."}])

    child = Agent(
        name="b",
        model=Model(lambda asked: call("remind") if last_input(asked) == "x" else last_input(asked)),
        tools=[remind],
    )
    assert (await relay("a", child, runtime=runtime).run("x")).text == "a: Be brief."
