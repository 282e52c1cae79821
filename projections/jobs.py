"""The jobs of long-running tools. Their results stay in the log."""

from collections.abc import Iterable

from annalis.kernel import events as ev
from annalis.kernel.ids import Stream
from annalis.kernel.log.reading import Entry
from annalis.projections.projection import Change, Projection

_START = (
    "INSERT INTO {table} VALUES (?,?,?,?,?,?,?,?,?,?,?,?,'pending',NULL,NULL,NULL) ON CONFLICT (id, tenant_id)"
    " DO UPDATE SET status='pending', reason=NULL, owner=excluded.owner, expires_at=excluded.expires_at, seq=NULL"
)
_THE_JOB = "WHERE id=? AND tenant_id=? AND session_id=?"
_END = f"UPDATE {{table}} SET status=?, reason=?, actor=?, seq=?, owner=NULL {_THE_JOB}"
_ERASE = "UPDATE {table} SET status='erased', reason=NULL, owner=NULL, seq=NULL WHERE tenant_id=? AND session_id=?"


class JobList(Projection):
    name = "jobs"
    columns = (
        "id TEXT NOT NULL, tenant_id TEXT NOT NULL, session_id TEXT NOT NULL, root_session_id TEXT NOT NULL,"
        " run_id TEXT NOT NULL, agent TEXT NOT NULL, tool TEXT NOT NULL, repeatable INTEGER NOT NULL,"
        " digest TEXT NOT NULL, position BIGINT NOT NULL, owner TEXT, expires_at TEXT, status TEXT NOT NULL,"
        " reason TEXT, actor TEXT, seq BIGINT, PRIMARY KEY (id, tenant_id),"
        " UNIQUE (tenant_id, session_id, id), UNIQUE (tenant_id, root_session_id, digest, id),"
        " UNIQUE (status, position, id), UNIQUE (position, id)"
    )
    types = ("job.started", "job.deferred", "job.uncertain", "job.completed", "job.failed", "session.erased")

    def fold(self, entry: Entry, stream: Stream) -> Iterable[Change]:
        session = (stream.tenant, stream.id)
        match event := entry.data:
            case ev.JobStarted():
                place = (event.handle, *session, entry.envelope.get("rootsession", stream.id), entry.run_id or "")
                work = (event.agent, event.tool, int(event.repeatable), event.digest, entry.row.position, event.owner)
                return [(_START, (*place, *work, event.expires_at and event.expires_at.isoformat()))]
            case ev.JobDeferred():
                return [(f"UPDATE {{table}} SET owner=NULL {_THE_JOB}", (event.handle, *session))]
            case ev.JobLeftUncertain():
                return [(_END, ("unknown", event.reason, None, entry.row.seq, event.handle, *session))]
            case ev.JobCompleted() | ev.JobFailed():
                status = "done" if isinstance(event, ev.JobCompleted) else "failed"
                return [(_END, (status, None, entry.envelope.get("actor"), entry.row.seq, event.handle, *session))]
            case ev.SessionErased(source=None):
                return [(_ERASE, session)]
        return []
