"""`runtime.approvals`: the calls that wait for a decision."""

from collections.abc import AsyncGenerator, Mapping
from datetime import UTC, datetime
from typing import Any

from annalis.kernel.actors import actor_or_user
from annalis.kernel.core.interventions import ApprovalDecision
from annalis.kernel.errors import AgentError, ErrorCode, PendingCall
from annalis.kernel.events import ApprovalRequested
from annalis.kernel.ids import DEFAULT_TENANT, Stream, Tenants, checked_id, parse_stream
from annalis.kernel.log.reading import decode
from annalis.kernel.log.trees import lineage_of
from annalis.kernel.verdict import at_its_root
from annalis.projections.inbox import ApprovalInbox
from annalis.projections.projection import where
from annalis.wiring import Parts, Wiring


class Approvals:
    """Any process may decide, without the agent's code. The run goes on when it is resumed."""

    def __init__(self, parts: Wiring) -> None:
        self._parts = parts

    async def list_pending(
        self,
        session_id: str | None = None,
        *,
        run_id: str | None = None,
        user_id: str | None = None,
        tenant_id: Tenants = DEFAULT_TENANT,
    ) -> list[PendingCall]:
        """The requests that can still be decided, oldest first."""
        filters = {"session_id": session_id, "run_id": run_id, "user_id": user_id}
        return [call async for _, call in pending_approvals(await self._parts(), tenant_id, 0, **filters)]

    async def approve(
        self,
        approval_id: str,
        *,
        args: Mapping[str, Any] | None = None,
        actor: str | None = None,
        reason: str = "",
        tenant_id: str = DEFAULT_TENANT,
    ) -> None:
        """Allow the call, with the arguments of the request or with `args`. `actor` defaults to the system's user."""
        await self._decide(approval_id, ApprovalDecision(True, reason or "", args, actor_or_user(actor)), tenant_id)

    async def deny(
        self, approval_id: str, reason: str = "", *, actor: str | None = None, tenant_id: str = DEFAULT_TENANT
    ) -> None:
        """Refuse the call. The model reads `reason`."""
        await self._decide(approval_id, ApprovalDecision(False, reason or "", None, actor_or_user(actor)), tenant_id)

    async def _decide(self, approval_id: str, decision: ApprovalDecision, tenant_id: str) -> None:
        """The first decision wins. Repeating it does nothing, and contradicting it raises."""
        session_id, tool, status, decider, edit = await self._find(approval_id, tenant_id)
        engine, stream = (await self._parts()).engine, Stream.session(session_id, tenant_id)
        if status == "pending":
            made = await engine.decide_approval(stream, approval_id, decision, "")
            if made and not getattr(made.events[0], "expired", False):
                return
            _, _, status, decider, edit = await self._find(approval_id, tenant_id)
        if status == "approved" and decision.approved:
            if edit == (
                None if decision.args is None else (await engine.journals.open(stream)).digest([tool, decision.args])
            ):
                return
            status = "approved, with other arguments,"
        elif status in ("denied", "expired") and not decision.approved:
            return
        causes = {"expired": "has expired", "revoked": "was revoked: its run ended or its call changed"}
        cause = causes.get(status, f"was already {status} by {decider}")
        raise AgentError(ErrorCode.HITL_DECISION, f"Approval {approval_id} {cause}.")

    async def _find(self, approval_id: str, tenant_id: str) -> tuple[str, str, str, str | None, str | None]:
        clause, params = where(checked_id("tenant_id", tenant_id), id=checked_id("The approval's id", approval_id))
        select = f"SELECT stream, tool, status, actor, edit FROM {{table}} {clause}"
        for row in await (await self._parts()).projector.query(ApprovalInbox, select, params):
            return row
        raise no_approval(approval_id, tenant_id)


async def pending_approvals(
    parts: Parts, tenant_id: Tenants, after: int, **equal: object
) -> AsyncGenerator[tuple[int, PendingCall], None]:
    """Each with its position."""
    now, (clause, params) = datetime.now(UTC), where(tenant_id, status="pending", **equal)
    select = f"SELECT position, run_id, session_id, tenant_id FROM {{table}} {clause} AND position>? ORDER BY position"
    for position, run_id, session_id, tenant in await parts.projector.query(ApprovalInbox, select, [*params, after]):
        for row in await parts.store.read_log(position - 1, position):
            asked = (await decode(parts.store, row)).data
            if isinstance(asked, ApprovalRequested) and not (asked.expires_at and now >= asked.expires_at):
                place = (asked.call_id, run_id, session_id, tenant)
                call = PendingCall(asked.approval_id, asked.tool, asked.args, *place, asked.reason, asked.expires_at)
                is_own = parse_stream(row.stream).id == session_id
                yield position, call if is_own else at_its_root(call, await lineage_of(parts.store, row.stream))


def no_approval(approval_id: str, tenant_id: str) -> AgentError:
    return AgentError(ErrorCode.NOT_FOUND, f"There is no approval {approval_id!r} in tenant {tenant_id!r}.")
