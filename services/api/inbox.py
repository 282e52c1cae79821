"""What waits for a person: approvals, and calls whose outcome is unknown."""

from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import fields
from datetime import datetime
from typing import Annotated, Any, Self

from fastapi import APIRouter, Query

from annalis import AgentError, ErrorCode, PendingCall
from annalis.approvals import no_approval, pending_approvals
from annalis.kernel.events import Resolution
from annalis.kernel.ids import Stream, Tenants
from annalis.kernel.log.reading import decode_facts
from annalis.kernel.messages import Frozen
from annalis.kernel.values import Value
from annalis.projections.inbox import ApprovalInbox, UncertainCalls
from annalis.projections.projection import where
from annalis.projections.runs import RunList
from annalis.runs import no_call
from annalis.services.api.access import Access, Approver, Cursor, Inspector, Page, PageSize, PathId, page_of
from annalis.services.api.conversation import ancestors

router = APIRouter(tags=["inbox"])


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
    agent: str | None
    """Of the root run."""
    user_id: str | None
    since: datetime | None
    """When it came to wait. That is not recorded yet if its process has crashed."""
    can_retry: bool
    """Its outcome is unknown, and its run could still make it again."""
    forks: list[str]
    """The forks that inherited this unknown outcome, and are not listed by themselves."""

    @classmethod
    async def of(cls, access: Access, call: PendingCall, forks: Sequence[str] = ()) -> Self:
        parts, is_approval, agent, since = access.parts, call.id != call.call_id, None, None
        clause, params = where(call.tenant_id, id=call.run_id)
        for row in await parts.projector.query(RunList, f"SELECT agent FROM {{table}} {clause}", params):
            agent = row[0]
        clause, params = where(call.tenant_id, id=call.id)
        table = ApprovalInbox if is_approval else UncertainCalls
        for (position,) in await parts.projector.query(table, f"SELECT position FROM {{table}} {clause}", params):
            for event in await parts.store.read_log(position - 1, position):
                since = decode_facts(event).envelope["time"]
        about = {
            "agent": agent,
            "user_id": await access.service.user_of(Stream.session(call.session_id, call.tenant_id)),
            "since": since,
            "can_retry": not is_approval and await _is_open(access, call),
            "forks": forks,
        }
        return cls.model_validate({field.name: getattr(call, field.name) for field in fields(call)} | about)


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
    positions, calls, tenants = {}, list[Pending](), access.covering(session_id, run_id)
    filters = {"session_id": session_id, "run_id": run_id, "user_id": access.principal.user_id}
    async with aclosing(pending_approvals(access.parts, tenants, int(cursor or 0), **filters)) as pending:
        async for position, call in pending:
            calls.append(await Pending.of(access, call))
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
    """The calls that were started, and may or may not have taken effect. Each is listed once, however it was forked."""
    groups = await _by_origin(access, await _uncertain(access, access.covering(session_id), session_id))
    wanted = sorted((group for group in groups if group[0].id > cursor), key=lambda group: group[0].id)[: limit + 1]
    calls = [await Pending.of(access, call, [copy.session_id for copy in copies]) for call, *copies in wanted]
    return page_of(calls, limit, lambda call: call.id)


@router.post("/uncertain-calls/{call_id}/reconcile")
async def reconcile(
    access: Approver,
    call_id: PathId,
    body: Reconciliation,
    forks: Annotated[bool, Query(description="Record `done` or `failed` in the call's `forks` too.")] = False,
) -> Decided:
    """`done`: it took effect, and the model reads `result`. `failed`: it did not. `retry`: it runs again."""
    ids, is_retry = [call_id], body.outcome == "retry"
    if access.principal.user_id or is_retry or forks:
        calls = await _uncertain(access, access.tenant_id)
        call = next((call for call in calls if call.id == call_id), None)
        if access.principal.user_id and not call:
            raise no_call(call_id, access.tenant_id)
        if is_retry and call and not await _is_open(access, call):
            raise AgentError(
                ErrorCode.CONFLICT,
                f"Call {call_id} cannot run again: its run has ended, or it was inherited by a fork. "
                "Record it as done or failed.",
            )
        for first, *copies in await _by_origin(access, calls) if forks and not is_retry else ():
            ids += [copy.id for copy in copies if first.id == call_id]
    for each in ids:
        await access.runtime.runs.reconcile(each, body.outcome, result=body.result, **access.by)
    return Decided(id=call_id, status=body.outcome)


async def _session_of(access: Access, approval_id: str) -> Stream:
    """That of its tree's root, which a worker takes up after the decision."""
    clause, params = where(access.tenant_id, id=approval_id)
    for row in await access.parts.projector.query(ApprovalInbox, f"SELECT session_id FROM {{table}} {clause}", params):
        if await access.owns(stream := access.stream(row[0])):
            return stream
    raise no_approval(approval_id, access.tenant_id)


async def _uncertain(access: Access, tenants: Tenants, session_id: str | None = None) -> list[PendingCall]:
    calls = await access.runtime.runs.list_uncertain(session_id, tenant_id=tenants)
    return [call for call in calls if await access.owns(Stream.session(call.session_id, call.tenant_id))]


def _stream_of(call: PendingCall) -> Stream:
    return Stream.session(call.child_run_id or call.session_id, call.tenant_id)


async def _is_open(access: Access, call: PendingCall) -> bool:
    run = (await access.parts.engine.journals.open(_stream_of(call))).state.active
    return bool(run and run.call(call.call_id))


async def _by_origin(access: Access, calls: list[PendingCall]) -> list[list[PendingCall]]:
    """A fork has its own id for a call in doubt. Those for one call go together, the nearest to the original first."""
    groups: dict[tuple[str, str], list[tuple[int, PendingCall]]] = {}
    for call in calls:
        origin, depth = call.id, 0
        async for _, fork in ancestors(access.parts.store, _stream_of(call)):
            origin, depth = next((each.was for each in fork.in_doubt if each.id == origin), origin), depth + 1
        groups.setdefault((call.tenant_id, origin), []).append((depth, call))
    return [[call for _, call in sorted(group, key=lambda each: (each[0], each[1].id))] for group in groups.values()]
