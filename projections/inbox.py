"""What waits for a person: approvals, and calls whose outcome is unknown. Their arguments stay in the log."""

from collections.abc import Iterable

from annalis.kernel import events as ev
from annalis.kernel.ids import Stream
from annalis.kernel.log.reading import Entry
from annalis.projections.projection import Change, Projection

_COLUMNS = (
    "tenant_id TEXT NOT NULL, id TEXT NOT NULL, session_id TEXT NOT NULL, run_id TEXT NOT NULL, user_id TEXT,"
    " tool TEXT NOT NULL, status TEXT NOT NULL, actor TEXT, position BIGINT NOT NULL, edit TEXT, stream TEXT NOT NULL,"
    " PRIMARY KEY (id, tenant_id), UNIQUE (status, position, id)"
)
_OPEN = (
    "INSERT INTO {table} VALUES (?,?,?,?,?,?,'pending',NULL,?,NULL,?)"
    " ON CONFLICT (id, tenant_id) DO UPDATE SET status='pending', actor=NULL"
)
_CLOSE = "UPDATE {table} SET status=?, actor=?, edit=? WHERE tenant_id=? AND id=? AND status='pending'"


def _opened(entry: Entry, stream: Stream, id_: str, tool: str, user_id: str | None = None) -> list[Change]:
    """Its session and run are its tree's root."""
    root = (entry.envelope.get("rootsession", stream.id), entry.envelope.get("root", entry.run_id or ""))
    return [(_OPEN, (stream.tenant, id_, *root, user_id, tool, entry.row.position, stream.id))]


def _closed(entry: Entry, stream: Stream, id_: str, status: str, edit: str | None = None) -> list[Change]:
    return [(_CLOSE, (status, entry.envelope.get("actor"), edit, stream.tenant, id_))]


class ApprovalInbox(Projection):
    name = "approvals"
    version = 2
    columns = _COLUMNS
    types = ("approval.requested", "approval.decided", "approval.revoked")

    def fold(self, entry: Entry, stream: Stream) -> Iterable[Change]:
        match event := entry.data:
            case ev.ApprovalRequested():
                return _opened(entry, stream, event.approval_id, event.tool, event.user_id)
            case ev.ApprovalDecided():
                status = "approved" if event.approved else "expired" if event.expired else "denied"
                return _closed(entry, stream, event.approval_id, status, event.digest if event.edited else None)
            case ev.ApprovalRevoked():
                return _closed(entry, stream, event.approval_id, "revoked")
        return []


class UncertainCalls(Projection):
    """A call that is repeated because that is safe stays listed here: its session says whether it is still in doubt."""

    name = "uncertain_calls"
    version = 2
    columns = _COLUMNS
    types = ("tool.uncertain", "tool.reconciled", "session.forked")

    def fold(self, entry: Entry, stream: Stream) -> Iterable[Change]:
        match event := entry.data:
            case ev.ToolLeftUncertain():
                return _opened(entry, stream, event.call_id, event.tool)
            case ev.SessionForked():
                return [change for call in event.in_doubt for change in _opened(entry, stream, call.id, call.tool)]
            case ev.ToolReconciled():
                return _closed(entry, stream, event.call_id, event.outcome)
        return []
