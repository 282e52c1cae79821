"""Checks and redactions of what goes into a run, and of what comes out."""

import json
import logging
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from annalis.kernel import events as ev
from annalis.kernel.callables import resolved
from annalis.kernel.errors import GuardrailError, InvalidInput
from annalis.kernel.hooks import HookContext
from annalis.kernel.ids import checked_id
from annalis.kernel.messages import Block, MessageContent
from annalis.kernel.models import ModelCompletion, PublicPart
from annalis.kernel.response_format import unfenced
from annalis.kernel.values import as_text, copied

logger = logging.getLogger("annalis")

Note = Callable[[ev.GuardrailChecked], object]

_WORDED = {"text": ("text",), "reasoning": ("text",), "tool_call": ("args", "malformed"), "non_standard": ("value",)}
"""The fields that are redacted, by type of block."""


@dataclass(frozen=True, slots=True)
class GuardrailResult:
    passed: bool
    reason: str = ""


@dataclass(frozen=True, slots=True)
class Guardrail:
    """`validate(text, ctx)`, sync or async, gives `True`, `False` or a `GuardrailResult`. Anything else fails."""

    name: str
    validate: Callable[[str, HookContext], Any]

    def __post_init__(self) -> None:
        if not callable(self.validate):
            raise InvalidInput(f"The guardrail {checked_id('A name', self.name)!r} needs a function as validate.")
        checked_id("A guardrail's name", self.name)


@dataclass(frozen=True, slots=True)
class Guardrails:
    input: Sequence[Guardrail] = ()
    output: Sequence[Guardrail] = ()

    def __post_init__(self) -> None:
        for stage in (self.input, self.output):
            if not (isinstance(stage, list | tuple) and all(isinstance(each, Guardrail) for each in stage)):
                raise InvalidInput("Guardrails takes lists of Guardrail(name, validate).")


class Redactor(NamedTuple):
    name: str
    redact: Callable[[str], str]
    """It may raise `GuardrailError` to refuse the text."""


_Guard = TypeVar("_Guard", bound=Guardrail | Redactor)


def joined(first: Sequence[_Guard], second: Sequence[_Guard]) -> list[_Guard]:
    return [*first, *(each for each in second if each not in first)]


def guard_names(redactors: Sequence[Redactor], guardrails: Sequence[Guardrail]) -> list[str]:
    return [*(each.name for each in redactors), *(each.name for each in guardrails)]


async def enforce(guardrails: Sequence[Guardrail], stage: ev.Stage, text: str, ctx: HookContext, note: Note) -> None:
    """Note each verdict, and raise at the first failure."""
    for guardrail in guardrails:
        try:
            result = _read(await resolved(guardrail.validate(text, ctx)))
        except Exception:
            logger.exception("The guardrail %r failed, so the %s does not pass", guardrail.name, stage)
            result = GuardrailResult(False, "It could not decide.")
        note(ev.GuardrailChecked(name=guardrail.name, stage=stage, passed=result.passed, reason=result.reason))
        if not result.passed:
            raise GuardrailError(result.reason, guardrail.name, stage)


@dataclass
class Redaction:
    """One pass of some redactors over any number of texts. Each that changes something is noted once."""

    redactors: Sequence[Redactor]
    stage: ev.Stage
    note: Note
    _noted: set[str] = field(default_factory=set)

    def text(self, text: str) -> str:
        for name, redact in self.redactors:
            try:
                if not isinstance(redacted := redact(text), str):
                    raise TypeError(f"it returned a {type(redacted).__name__}")
            except Exception as error:  # Another error's text may quote what was to be hidden.
                reason = error.reason if isinstance(error, GuardrailError) else f"It raised {type(error).__name__}."
                self.note(ev.GuardrailChecked(name=name, stage=self.stage, passed=False, reason=reason))
                raise GuardrailError(reason, name, self.stage) from None
            if redacted != text and name not in self._noted:
                self._noted.add(name)
                self.note(ev.GuardrailChecked(name=name, stage=self.stage, passed=True, redacted=True))
            text = redacted
        return text

    def content(self, content: MessageContent) -> MessageContent:
        """Arguments too: a call that is handed in never runs, and its model may have repeated the text there."""

        def cleaned(block: Block) -> Block:
            fields = _WORDED.get(block.type, ())
            return block.model_copy(update={name: self.value(copied(getattr(block, name))) for name in fields})

        return self.text(content) if isinstance(content, str) else list(map(cleaned, content))

    def value(self, value: Any) -> Any:
        """JSON data, with its strings and whole numbers redacted."""
        if isinstance(value, Mapping):
            return {self.value(key): self.value(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.value(item) for item in value]
        if type(value) is int:
            return value if (redacted := self.text(str(value))) == str(value) else redacted
        return self.text(value) if isinstance(value, str) else value

    def reply(self, reply: ModelCompletion, spoken: Collection[str]) -> ModelCompletion:
        """`spoken` are the tools whose arguments are meant for the user."""
        parts = [PublicPart(self._text_or_json(text), phase) for text, phase in reply.public_parts()]
        return replace(
            reply,
            text="".join(text for text, phase in parts if phase != "reasoning_summary"),
            public=parts,
            thinking=reply.thinking and self.text(reply.thinking),
            tool_calls=[replace(c, args=self.value(c.args)) if c.name in spoken else c for c in reply.tool_calls],
        )

    def _text_or_json(self, text: str) -> str:
        if (data := _json_in(text)) is None:
            return self.text(text)
        return text if (redacted := self.value(data)) == data else as_text(redacted)


def said_in(reply: ModelCompletion, spoken: Collection[str]) -> str:
    """All of a reply that would reach the user."""
    summaries = [text for text, phase in reply.public_parts() if phase == "reasoning_summary"]
    data = _json_in(reply.text) if "\\" in reply.text else None
    arguments = [_legible(call.args) for call in reply.tool_calls if call.name in spoken]
    return "\n".join(filter(None, [*summaries, reply.text if data is None else _legible(data), *arguments]))


def _json_in(text: str) -> object:
    with suppress(ValueError, RecursionError):
        if isinstance(data := json.loads(unfenced(text)), dict | list):
            return data
    return None


def _legible(data: object) -> str:
    """JSON in which no escape hides a letter, or joins the word behind it."""
    return re.sub(r"\\.", lambda escape: escape[0] + " " * (escape[0][1] in "bfnrt"), as_text(data))


def _read(answer: object) -> GuardrailResult:
    if isinstance(answer, Mapping):
        answer = GuardrailResult(answer["pass"], answer.get("reason") or "")
    answer = GuardrailResult(answer) if isinstance(answer, bool) else answer
    if not (isinstance(answer, GuardrailResult) and isinstance(answer.passed, bool)):
        raise InvalidInput(f"validate returned a {type(answer).__name__}, not True, False or a GuardrailResult.")
    return GuardrailResult(answer.passed, str(answer.reason)[:4000])
