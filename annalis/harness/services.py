"""The port of a custom driver. Each of its awaitables is a recorded call, so the driver can be replayed."""

import types
from collections.abc import Awaitable, Callable, Coroutine, Generator, Mapping, Sequence
from contextlib import suppress
from hashlib import sha256
from typing import Any

from annalis.harness.definition import MAIN_ROLE, RESERVED
from annalis.kernel.arguments import names_of
from annalis.kernel.core.flow import Ask, Brief, Join, Steps, asking, together
from annalis.kernel.core.state import Call
from annalis.kernel.errors import AgentError, ErrorCode, InvalidInput
from annalis.kernel.messages import ChatMessage, checked_messages, text_of
from annalis.kernel.models import ToolWire
from annalis.kernel.values import as_text, copied

MODEL, QUESTION, ANSWER, MESSAGES, OBSERVE, GET_STATE, SET_STATE, EMIT, FINISH = (
    RESERVED + name
    for name in ("model", "question", "answer", "messages", "observe", "get_state", "set_state", "emit", "finish")
)
PURPOSE = "driver"
"""Of a custom driver's requests to models."""


class ExecutionServices:
    """All that a custom driver may await. After a restart the driver runs again, and gets the recorded results."""

    def __init__(self, brief: Brief, tools: Mapping[str, ToolWire], roles: Sequence[str]) -> None:
        self.input: ChatMessage = brief.input
        self.tools = list(tools.values())
        """Those that are granted, with the agents among them."""
        self.model_roles = list(roles)
        self._brief, self._wires = brief, tools
        self._calls = self._messages_read = 0

    def history(self) -> list[ChatMessage]:
        """The session's messages before the input."""
        return self._brief.history()

    async def model(
        self, prompt: str | Sequence[ChatMessage], *, role: str = MAIN_ROLE, tools: Sequence[str] = ()
    ) -> ChatMessage:
        """A model's reply. It is offered the `tools` that are named, and its `tool_calls` are yours to dispatch."""
        if role not in self.model_roles:
            message = f"The model role {role!r} is not defined and granted, as {self.model_roles} are."
            raise AgentError(ErrorCode.POLICY_DENIED, message)
        messages = [ChatMessage(role="user", content=prompt)] if isinstance(prompt, str) else checked_messages(prompt)
        wires = [self._wire(name) for name in names_of("tools", tools)]
        # The digest tells a replay that the request has changed. Ids are left out, since they are not sent.
        request = as_text(
            [[each.model_dump(mode="json", exclude={"id"}) for each in messages], sorted(wire.name for wire in wires)]
        )
        args = {"role": role, "request": sha256(request.encode(errors="replace")).hexdigest()[:16]}
        return ChatMessage.model_validate_json(as_text(await self._call(MODEL, args, (role, messages, wires))))

    async def dispatch(self, tool: str, args: Mapping[str, Any] | None = None) -> Any:
        """A tool's output, by way of policies and approval. It raises `AgentError` if the call fails or is denied."""
        if not isinstance(args, Mapping | None):
            raise InvalidInput(f"The arguments of {tool!r} must be a mapping, not a {type(args).__name__}.")
        return await self._call(self._wire(tool).name, args or {})

    async def run_agent(self, name: str, input: str) -> Any:
        """The answer of one of the abilities' agents, which runs as a child."""
        return await self.dispatch(name, {"input": input})

    async def ask(self, question: str, options: Sequence[str] = ()) -> str:
        """Wait, for however long, for the handle's `reply`."""
        await self._call(QUESTION, {"question": question, "options": names_of("options", options)})
        return str(await self._call(ANSWER, {}))

    async def messages(self) -> list[str]:
        """What has been sent to steer the run since the driver last looked."""
        sent: list[str] = await self._call(MESSAGES, {"after": self._messages_read})
        self._messages_read += len(sent)
        return sent

    async def observe(self, read: Callable[[], Any]) -> Any:
        """Record what may differ on a replay, such as the time. `read` must be safe to repeat, and may be async."""
        return await self._call(OBSERVE, {}, read)

    async def get_state(self, key: str, default: Any = None) -> Any:
        """A value of the session's state, which tools see as `ctx.state`."""
        return await self._call(GET_STATE, {"key": key}, (key, default))

    async def set_state(self, key: str, value: Any) -> None:
        await self._call(SET_STATE, {"key": key}, (key, value))

    async def emit(self, type: str, data: object = None) -> None:
        """Record an event of your own in the run."""
        await self._call(EMIT, {"type": type}, (type, data))

    async def gather(self, *work: Awaitable[Any]) -> list[Any]:
        """Their results, in order. They run side by side, and the first error is raised once all have ended."""

        async def caught(each: Awaitable[Any]) -> tuple[Any, Exception | None]:
            try:
                return await each, None
            except Exception as error:
                return None, error

        ends = await _awaiting(together([steps_of(caught, each) for each in work]))
        for error in filter(None, (error for _, error in ends)):
            raise error
        return [result for result, _ in ends]

    def _wire(self, name: str) -> ToolWire:
        if name not in self._wires:
            raise AgentError(ErrorCode.POLICY_DENIED, f"The tool {name!r:.80} is not defined and granted.")
        return self._wires[name]

    async def _call(self, tool: str, args: Mapping[str, Any], given: object = None) -> Any:
        self._calls += 1
        ask = Ask(f"call#{self._calls}", tool, copied(dict(args)), given)
        call: Call = await _awaiting(asking(ask))
        if call.is_error:
            raise AgentError(ErrorCode.STEP_FAILED, text_of(call.content))
        return call.result()


@types.coroutine
def _awaiting(steps: Steps) -> Generator[Any, Any, Any]:
    return (yield from steps)


def steps_of(function: Callable[..., Coroutine[Any, Any, Any]], *args: object) -> Steps:
    """An async function as a program. Its errors here are past its own reach, so it cannot catch them and go on."""
    work, heard = function(*args), None
    try:
        while True:
            try:
                need = work.send(heard)
            except StopIteration as end:
                return end.value
            if not isinstance(need, Ask | Join):
                raise InvalidInput(
                    "A custom driver awaited something other than its services, which a restart could not replay. "
                    "Put that in a tool, or use services.observe or services.gather."
                )
            heard = yield need
            if isinstance(need, Ask) and (heard.name, as_text(heard.asked.args)) != (need.tool, as_text(need.args)):
                raise AgentError(
                    ErrorCode.DEFINITION_CHANGED,
                    f"The driver's {need.key} is not the call of {heard.name} that was recorded. A driver may depend "
                    "only on its input and its services: use services.observe for the rest.",
                )
    finally:
        with suppress(Exception):  # A run that is put aside is replayed, and then reaches its own `finally` blocks.
            work.close()
