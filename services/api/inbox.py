"""What waits for a person: approvals, and calls whose outcome is unknown."""

from contextlib import aclosing
from datetime import datetime
from typing import Annotated, Any, Self

from fastapi import APIRouter

from annalis import PendingCall
from annalis.approvals import no_approval
from annalis.kernel.events import Resolution
from annalis.kernel.ids import Stream
from annalis.kernel.messages import Frozen
from annalis.kernel.values import Value
from annalis.runs import no_call
from annalis.services.api.access import Access, Approver, Cursor, Page, PageSize, PathId, allow, page_of

router = APIRouter(tags=["inbox"])

Inspector = Annotated[Access, allow("approver", "auditor")]


class Pending(Frozen):
    """`id` is what approve, deny or reconcile takes."""

    id: str
    tool: str
    args: Value
    call_id: str
    run_id: str
    session_id: str
    tenant_id: str
    reason: str
    expires_at: datetime | None
    path: list[str]
    """For a call in a child run: the agents from the root down to it. `run_id` and `session_id` are the root's."""
    child_run_id: str | None

    @classmethod
    def of(cls, call: PendingCall) -> Self:
        return cls.model_validate(call, from_attributes=True)


class Denial(Frozen):
    reason: str = ""


class Approval(Denial):
    args: dict[str, Any] | None = None
    """In the place of all of the call's arguments."""


class Reconciliation(Frozen):
    outcome: Resolution
    result: Any = None


class Decided(Frozen):
    id: str
    status: str


@router.get("/approvals")
async def list_approvals(
    access: Inspector,
    session_id: str | None = None,
    run_id: str | None = None,
    limit: PageSize = 100,
    cursor: Cursor = None,
) -> Page[Pending]:
    """The requests that can still be decided, oldest first, with their exact arguments."""
    positions, calls = {}, list[Pending]()
    filters = {"session_id": session_id, "run_id": run_id, "user_id": access.principal.user_id}
    async with aclosing(access.runtime.approvals._pending(access.tenants, int(cursor or 0), **filters)) as pending:
        async for position, call in pending:
            calls.append(Pending.of(call))
            positions[call.id] = position
            if len(calls) > limit:
                break
    return page_of(calls, limit, lambda call: positions[call.id])


@router.post("/approvals/{approval_id}/approve")
async def approve(access: Approver, approval_id: PathId, body: Approval | None = None) -> Decided:
    """The first decision wins: repeating it does nothing, and contradicting it is a conflict."""
    stream = await _session_of(access, approval_id)
    await access.runtime.approvals.approve(approval_id, **dict(body or {}), **access.by)
    access.service.nudge(stream)
    return Decided(id=approval_id, status="approved")


@router.post("/approvals/{approval_id}/deny")
async def deny(access: Approver, approval_id: PathId, body: Denial | None = None) -> Decided:
    stream = await _session_of(access, approval_id)
    await access.runtime.approvals.deny(approval_id, **dict(body or {}), **access.by)
    access.service.nudge(stream)
    return Decided(id=approval_id, status="denied")


@router.get("/uncertain-calls")
async def list_uncertain_calls(
    access: Inspector, session_id: str | None = None, limit: PageSize = 100, cursor: str = ""
) -> Page[Pending]:
    """The calls that were started, and may or may not have taken effect."""
    calls = sorted(
        (call for call in await _uncertain(access, session_id) if call.id > cursor), key=lambda call: call.id
    )
    return page_of(list(map(Pending.of, calls[: limit + 1])), limit, lambda call: call.id)


@router.post("/uncertain-calls/{call_id}/reconcile")
async def reconcile(access: Approver, call_id: PathId, body: Reconciliation) -> Decided:
    """`done`: it took effect, and the model reads `result`. `failed`: it did not. `retry`: it runs again."""
    if access.principal.user_id and call_id not in [call.id for call in await _uncertain(access, None)]:
        raise no_call(call_id, access.tenant_id)
    await access.runtime.runs.reconcile(call_id, body.outcome, result=body.result, **access.by)
    return Decided(id=call_id, status=body.outcome)


async def _session_of(access: Access, approval_id: str) -> Stream:
    """The one that a worker takes up after the decision."""
    stream = access.stream((await access.runtime.approvals._find(approval_id, access.tenant_id))[0])
    if not await access.owns(stream):
        raise no_approval(approval_id, access.tenant_id)
    return await access.root_of(stream)


async def _uncertain(access: Access, session_id: str | None) -> list[PendingCall]:
    calls = await access.runtime.runs.list_uncertain(session_id, tenant_id=access.tenants)
    return [call for call in calls if await access.owns(Stream.session(call.session_id, call.tenant_id))]
