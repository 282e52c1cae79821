"""A session's events as AG-UI's. What has already happened is told by a snapshot, so nothing is ever told twice."""

from collections.abc import Iterator, Set

from ag_ui import core as ui

from annalis.kernel import events as ev
from annalis.kernel.core.evolve import evolve
from annalis.kernel.core.state import State
from annalis.kernel.log.reading import Entry
from annalis.kernel.values import plain
from annalis.services.api.access import Access
from annalis.services.api.agui_messages import FROM_LOG, conversation, history, shown
from annalis.services.api.conversation import question_in

Events = Iterator[ui.BaseEvent]


class Translation:
    """It folds the session from `state` on. `stored` are ids of the client's messages that the log surely has."""

    def __init__(self, access: Access, state: State, messages: list[ui.Message], stored: Set[str]) -> None:
        self.state, self._access, self._stored = state.copy(), access, stored
        self._held = {message.id: str(message.role) for message in conversation(messages)}
        """The role of each message that the client has, in its order."""
        self._texts: dict[str, str] = {}
        self._summaries: dict[str, str] = {}
        """Both hold what has been sent of each open message."""
        self._step: str | None = None
        self._children: dict[str, str] = {}
        """The child runs that have been announced and not ended, by their calls."""
        self._replaced = False
        self.questions: dict[str, str] = {}
        """What the session's calls have asked the user."""

    def open(self, catch_up: bool) -> Events:
        if catch_up:
            yield from self.snapshot()
        if self._access.sees_content:
            yield ui.StateSnapshotEvent(snapshot=plain(self.state.values))
        for message_id, text in self.state.active.drafts.items() if self.state.active else ():
            yield from self._text(message_id, text)

    def take(self, entry: Entry) -> Events:
        event, said, values = entry.data, self.state.transcript.length, self.state.values
        evolve(self.state, event, entry.run_id)
        match event:
            case ev.MessageDelta(phase="reasoning_summary"):
                if len(sent := self._summaries.get(event.message_id, "")) == event.offset:  # Else we came late.
                    yield from self._summary(event.message_id, sent + event.text)
            case ev.MessageDelta() if self.state.active:
                yield from self._text(event.message_id, self.state.active.drafts.get(event.message_id, ""))
            case ev.MessageCompleted():
                grow = self._summary if event.phase == "reasoning_summary" else self._text
                yield from grow(event.message_id, event.text)
                yield from self._end(event.message_id)
            case ev.MessageFailed():
                withdrawn = event.message_id in self._texts and not event.text
                yield from self._text(event.message_id, event.text)
                yield from self._end(event.message_id)
                if withdrawn:
                    yield from self.snapshot()
            case ev.QuestionAsked():
                self.questions |= question_in(event)
            case ev.RunSteered():
                yield from self.snapshot()
            case ev.RunInput() if self._replaced:  # That snapshot lacked this input, or had it in an earlier place.
                yield from self.snapshot()
        if self._access.sees_content:
            yield from self._workings(event, said, values)
            yield from self._subagents(event)

    def close(self) -> Events:
        for message_id in [*self._texts, *self._summaries]:
            yield from self._end(message_id)
        while self._children:
            waits = ui.SubagentFinishedSuspendedOutcome()
            yield ui.SubagentFinishedEvent(subagent_run_id=self._children.popitem()[1], outcome=waits)
        yield from self._end_step()

    def snapshot(self) -> Events:
        """A client leaves the messages that it has where they are, so those out of order are first taken away."""
        messages = history(self._access, self.state, self.questions)
        messages += [ui.AssistantMessage(id=id, content=text) for id, text in self._texts.items()]
        answered = max((index for index, each in enumerate(messages) if each.role != "user"), default=0)
        agreed = 0
        for message, (id, role) in zip(messages, self._held.items(), strict=False):
            # Under an id that is not known to be stored, trailing input would come back as new.
            keeps_id = (agreed < answered or id in self._stored) and not id.startswith(FROM_LOG)
            if keeps_id and message.role == role == "user":
                message.id = id
            if message.id != id:
                break
            agreed += 1
        if any(message.id in self._held for message in messages[agreed:]):
            yield ui.MessagesSnapshotEvent(messages=messages[:agreed])
        self._held, self._replaced = {message.id: message.role for message in messages}, True
        yield ui.MessagesSnapshotEvent(messages=messages)

    def _workings(self, event: object, said: int, values: dict[str, object]) -> Events:
        """Steps, state and tools, none of which is public."""
        for message in shown(self._access, self.state.transcript.messages(said), said):
            if isinstance(message, ui.ToolMessage):
                self._held[message.id] = message.role
                yield ui.ToolCallResultEvent(
                    message_id=message.id, tool_call_id=message.tool_call_id, content=message.content
                )
            for call in (isinstance(message, ui.AssistantMessage) and message.tool_calls) or ():
                self._held[message.id] = message.role
                yield ui.ToolCallStartEvent(
                    tool_call_id=call.id, tool_call_name=call.function.name, parent_message_id=message.id
                )
                yield ui.ToolCallArgsEvent(tool_call_id=call.id, delta=call.function.arguments)
                yield ui.ToolCallEndEvent(tool_call_id=call.id)
        if isinstance(event, ev.StepStarted):
            yield from self._end_step()
            self._step = f"step {event.step}"
            yield ui.StepStartedEvent(step_name=self._step)
        elif isinstance(event, ev.StateChanged):
            path = "/" + event.key.replace("~", "~0").replace("/", "~1")
            if not event.deleted:
                yield _patch(op="add", path=path, value=plain(event.value))
            elif event.key in values:
                yield _patch(op="remove", path=path)

    def _subagents(self, event: object) -> Events:
        """A child that waits stays open, since it may go on within this stream."""
        match event:
            case ev.ToolStarted(child=str(child)) if event.call_id not in self._children:
                self._children[event.call_id] = child
                call = self.state.active and self.state.active.call(event.call_id)
                by_model = event.call_id if call and call.key is None else None
                yield ui.SubagentStartedEvent(subagent_run_id=child, name=event.tool, parent_tool_call_id=by_model)
            case ev.ToolCompleted() if event.call_id in self._children:
                done = ui.SubagentFinishedSuccessOutcome()
                yield ui.SubagentFinishedEvent(subagent_run_id=self._children.pop(event.call_id), outcome=done)
            case ev.ToolFailed() | ev.ToolLeftUncertain() if event.call_id in self._children:
                child = self._children.pop(event.call_id)
                yield ui.SubagentErrorEvent(subagent_run_id=child, message=event.message, code=event.reason)

    def _text(self, id: str, text: str) -> Events:
        """`text` is all of it so far."""
        if more := text[len(self._texts.get(id, "")) :]:
            if id not in self._texts:
                yield ui.TextMessageStartEvent(message_id=id, role="assistant")
            self._texts[id], self._held[id] = text, "assistant"
            yield ui.TextMessageContentEvent(message_id=id, delta=more)

    def _summary(self, id: str, text: str) -> Events:
        if more := text[len(self._summaries.get(id, "")) :]:
            if id not in self._summaries:
                yield ui.ReasoningStartEvent(message_id=id)
                yield ui.ReasoningMessageStartEvent(message_id=id, role="reasoning")
            self._summaries[id] = text
            yield ui.ReasoningMessageContentEvent(message_id=id, delta=more)

    def _end(self, id: str) -> Events:
        if self._texts.pop(id, None):
            yield ui.TextMessageEndEvent(message_id=id)
        if self._summaries.pop(id, None):
            yield ui.ReasoningMessageEndEvent(message_id=id)
            yield ui.ReasoningEndEvent(message_id=id)

    def _end_step(self) -> Events:
        if self._step:
            yield ui.StepFinishedEvent(step_name=self._step)
        self._step = None


def _patch(**operation: object) -> ui.BaseEvent:
    return ui.StateDeltaEvent.model_validate({"delta": [operation]})
