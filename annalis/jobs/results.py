"""A job's result on its way into the log: as JSON, within the limit, and redacted."""

from collections.abc import Sequence
from typing import Any

from annalis.kernel import events as ev
from annalis.kernel.effects.tool_call import _blocks
from annalis.kernel.errors import ErrorCode, InvalidInput
from annalis.kernel.guardrails import Redaction, Redactor
from annalis.kernel.log.record import Prepared, prepare
from annalis.kernel.tools import ToolResult

MAX_RESULT_BYTES = 8 * 1024 * 1024
"""Well below the limit of an event, so that the call which reads it can be stored too."""


def completion(handle: str, result: Any) -> ev.JobCompleted:
    result = result if isinstance(result, ToolResult) else ToolResult(result)
    if blocks := _blocks(result.content):
        return ev.JobCompleted(handle=handle, content=blocks, artifact=result.artifact)
    return ev.JobCompleted(handle=handle, result=result.content, artifact=result.artifact)


def storable(event: ev.EventData, redactors: Sequence[Redactor]) -> list[Prepared]:
    """The event, and then the notes of what was done to it. It may raise `InvalidInput` or `GuardrailError`."""
    prepared = _within_limit(event)  # First, so that redactors see a model or a dataclass as the JSON that it becomes.
    notes: list[ev.EventData] = []
    if redactors:
        redaction, stored = Redaction(redactors, "result", notes.append), vars(prepared.data)
        changes = {
            name: redaction.content(value) if name == "content" and value else redaction.value(value)
            for name, value in stored.items()
            if name in event.content_fields
        }
        prepared = _within_limit(event.model_copy(update=changes))
    return [prepared, *map(prepare, notes)]


def _within_limit(event: ev.EventData) -> Prepared:
    prepared = prepare(event, "The job's result")
    if (size := len(prepared.content)) > MAX_RESULT_BYTES:
        message = f"The job's result is too large to store: {size:,} bytes as JSON, and the limit is 8 MiB."
        raise InvalidInput(message, ErrorCode.VALUE_TOO_LARGE)
    return prepared
