"""The jobs of long-running tools."""

from typing import Any

from fastapi import APIRouter

from annalis.jobs.records import JobInfo, JobStatus, no_job
from annalis.kernel.messages import Frozen
from annalis.services.api.access import Access, Approver, Cursor, Inspector, Page, PageSize, PathId, page_of
from annalis.services.api.inbox import Decided

router = APIRouter(tags=["jobs"])


class JobResult(Frozen):
    result: Any


class JobFailure(Frozen):
    message: str = ""


@router.get("/jobs")
async def list_jobs(
    access: Inspector,
    session_id: str | None = None,
    status: JobStatus | None = None,
    limit: PageSize = 100,
    cursor: Cursor = None,
) -> Page[JobInfo]:
    """The newest first."""
    jobs, before = list[JobInfo](), int(cursor) if cursor else None
    while len(jobs) <= limit and (
        found := await access.runtime.jobs.list(
            session_id, status=status, limit=max(limit + 1, 100), before=before, tenant_id=access.covering(session_id)
        )
    ):
        jobs += [job for job in found if await _owns(access, job)]
        before = found[-1].position
    return page_of(jobs, limit, lambda job: job.position)


@router.get("/jobs/{handle}")
async def get_job(access: Inspector, handle: PathId) -> JobInfo:
    job = await access.runtime.jobs.get(handle, tenant_id=access.tenant_id)
    if not await _owns(access, job):
        raise no_job(handle, access.tenant_id)
    return job


@router.post("/jobs/{handle}/complete")
async def complete_job(access: Approver, handle: PathId, body: JobResult) -> Decided:
    """The first result wins: repeating it does nothing, and contradicting it is a conflict."""
    await access.runtime.jobs.complete((await get_job(access, handle)).id, body.result, **access.by)
    return Decided(id=handle, status="done")


@router.post("/jobs/{handle}/fail")
async def fail_job(access: Approver, handle: PathId, body: JobFailure | None = None) -> Decided:
    await access.runtime.jobs.fail((await get_job(access, handle)).id, **dict(body or {}), **access.by)
    return Decided(id=handle, status="failed")


async def _owns(access: Access, job: JobInfo) -> bool:
    return await access.owns(job.stream._replace(id=job.root_session_id))
