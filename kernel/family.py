"""Trees of runs. Each child has a session of its own, so what concerns several is committed to them together."""

from typing import TYPE_CHECKING

from annalis.kernel import events as ev
from annalis.kernel.core.closing import close
from annalis.kernel.core.state import Call, Run, State
from annalis.kernel.ids import Stream

if TYPE_CHECKING:
    from annalis.kernel.journal import Draft, Journal, Journals

_ORPHANED = ev.RunCancelled(reason="The call that started it has ended.")
_NEWS = (ev.ApprovalDecided, ev.ToolReconciled, ev.RunSteered, ev.RunReleased, ev.RunCancelled)
_REMEMBERED_CHILDREN = 100


async def kin_drafts(
    journals: "Journals", stream: Stream, draft: "Draft", cut: int, actor: str | None, by_driver: bool
) -> dict["Journal", "Draft"]:
    """What must share a draft's commit: the end of the children that it has cut off, and a word to its tree's root."""
    drafts: dict[Journal, Draft] = {}
    orphans = list(draft.state.cut_children[cut:])
    while orphans:
        journal = await journals.open(stream._replace(id=orphans.pop()))
        if journal not in drafts and (run := (own := await journal.draft(actor)).state.active):
            known = len(own.state.cut_children)
            own.add(run.id, *close(own.state, run, _ORPHANED))
            drafts[journal] = own
            orphans += own.state.cut_children[known:]
    line = draft.state.lineage
    if line and not by_driver and any(isinstance(event, _NEWS) for _, event in draft.events):
        journal = await journals.open(stream._replace(id=line.root_session_id))
        if (run := (own := await journal.draft(actor)).state.active) and run.call(line.root_call_id):
            own.add(run.id, ev.RunWoken(call_id=line.root_call_id))
            drafts[journal] = own
    return drafts


async def waiting_below(journals: "Journals", stream: Stream, state: State) -> list[tuple[Stream, State]]:
    """The sessions of the child runs that a session's run waits for, and of theirs."""
    found = [(stream, state)]
    for _, each in found:
        for call in each.active.calls if each.active else ():
            if call.child and call.status == "waiting":
                child = stream._replace(id=call.child)
                found.append((child, (await journals.open(child)).state))
    return found[1:]


async def with_children(journals: "Journals", stream: Stream, run: Run) -> Run:
    """The run, with the usage and the charges of all below it."""
    whole, waiting = run.copy(), list(run.children)
    while waiting:
        state = (await journals.open(stream._replace(id=waiting.pop()))).state
        if child := state.active or state.last:
            whole.usage, whole.charges = whole.usage + child.usage, whole.charges + child.charges
            whole.unaccounted |= child.unaccounted
            waiting += child.children
    return whole


async def doubts_in(journals: "Journals", stream: Stream, state: State) -> list[Call]:
    """The unknown outcomes of a session, and of the children that it cut off, which no new child may repeat."""
    doubts, waiting = list(state.unresolved), list(state.cut_children[-_REMEMBERED_CHILDREN:])
    while waiting:
        child = (await journals.open(stream._replace(id=waiting.pop()))).state
        doubts += child.unresolved
        waiting += child.cut_children
    return doubts
