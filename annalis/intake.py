"""Input on its way into a session. It is redacted before anything stores it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from annalis.kernel import events as ev
from annalis.kernel.effects.scope import current_scope
from annalis.kernel.errors import AgentError, ErrorCode, GuardrailError, InvalidInput
from annalis.kernel.guardrails import Redaction, Redactor
from annalis.kernel.ids import Stream
from annalis.kernel.journal import Draft
from annalis.kernel.log.record import Prepared
from annalis.kernel.messages import ChatMessage
from annalis.kernel.middleware import AgentMiddleware
from annalis.wiring import Wiring

Redact = Callable[[str], str] | AgentMiddleware
_T = TypeVar("_T")


def redactors_of(given: Redact | Sequence[Redact] | None) -> list[Redactor]:
    redactors = []
    for each in given if isinstance(given, list | tuple) else [] if given is None else [given]:
        function = (
            each if callable(each) else getattr(each, "redact_input", None) or getattr(each, "redact_output", None)
        )
        if function is None:
            raise InvalidInput(f"redact takes functions of text, or pii_redact(...), not {each!r:.80}.")
        redactors.append(Redactor(getattr(each, "name", "redact"), function))
    return redactors


def questions_of(given: Any) -> Any:
    if given is None:
        return None
    from annalis.kernel.questions import checked_questions

    return checked_questions(given)


def redacted_message(redaction: Redaction, message: ChatMessage) -> ChatMessage:
    content = redaction.content(message.content)
    return message.model_copy(update={"content": content, "name": redaction.value(message.name)})


async def redacted(
    parts: Wiring,
    stream: Stream,
    contents: Sequence[_T],
    more: Sequence[Redactor] = (),
    each: Callable[[Redaction, Any], Any] = Redaction.content,
) -> tuple[Sequence[_T], list[ev.EventData]]:
    """The contents, and the events that say what was done to them. A refusal is recorded here, and raised."""
    notes: list[ev.EventData] = []
    if not (redactors := [*parts.redactors, *more]):
        return contents, notes
    try:
        return list(map(partial(each, Redaction(redactors, "input", notes.append)), contents)), notes
    except GuardrailError:
        journal = await (await parts()).engine.journals.open(stream)
        await journal.append(lambda draft: draft.add(None, notes[-1]))
        raise


def adding(stream: Stream, run_id: str | None, events: Sequence[ev.EventData | Prepared]) -> Callable[[Draft], None]:
    """Adds a caller's events to a draft, unless that caller is a tool or hook which has outlived an erasure."""
    scope = current_scope.get()

    def add(draft: Draft) -> None:
        if scope and scope.stream == stream and scope.state.erasures < draft.state.erasures:
            raise AgentError(ErrorCode.SESSION_ERASED, f"Session {stream.id!r} has been erased since this run began.")
        draft.add(run_id, *events)

    return add
