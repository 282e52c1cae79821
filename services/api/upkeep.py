"""The service itself: health, the caller, projections and lag."""

from datetime import datetime
from typing import Annotated

from fastapi import APIRouter, HTTPException, Request

from annalis.kernel.messages import Frozen
from annalis.services.api.access import Access, Anyone, Page, PathId, allow
from annalis.services.health import examine

router = APIRouter(tags=["service"])
probes = APIRouter(tags=["service"])

Operator = Annotated[Access, allow("auditor", reach="log")]


class Health(Frozen):
    status: str = "ok"


class Caller(Frozen):
    roles: list[str]
    tenant_id: str | None
    user_id: str | None
    actor: str
    expires_at: datetime | None
    position: int
    """The end of the log. Read it before a listing, and follow `/events` from there to miss nothing."""


class ProjectionState(Frozen):
    name: str
    version: int
    position: int
    lag: int
    fault: str | None


class StoreStatus(Frozen):
    url: str
    log: str
    generation: int
    position: int


class RelayStatus(Frozen):
    url: str
    stream: str
    position: int | None
    lag: int | None
    problem: str | None


class ProjectionStatus(Frozen):
    name: str
    version: int
    position: int
    lag: int
    problem: str | None


class ConsumerLag(Frozen):
    name: str
    lag: int
    tenant_id: str | None
    position: int | None
    instances: int | None
    dead_letters: int | None


class WorkerStatus(Frozen):
    id: str
    host: str
    pid: int
    agents: list[str]


class StuckRun(Frozen):
    id: str
    tenant_id: str
    session_id: str
    agent: str
    updated_at: datetime
    problem: str


class Status(Frozen):
    """Whatever has a `problem` needs a person."""

    store: list[StoreStatus]
    relay: list[RelayStatus]
    projection: list[ProjectionStatus]
    consumer: list[ConsumerLag]
    worker: list[WorkerStatus]
    stuck_run: list[StuckRun]


@probes.get("/health")
async def health(request: Request) -> Health:
    """The process answers, and no part of it has died. It needs no token."""
    if request.app.state.service.failure:
        raise HTTPException(503, "A part of the service has died. Its log says why. Restart it.")
    return Health()


@probes.get("/ready")
async def ready(request: Request) -> Health:
    """The store answers, and the service is not stopping. It needs no token."""
    if not await request.app.state.service.is_ready():
        raise HTTPException(503, "The service is stopping, or its store does not answer.")
    return Health()


@router.get("/me")
async def get_caller(access: Anyone) -> Caller:
    return Caller(**vars(access.principal), position=await access.parts.store.last_position())


@router.get("/status")
async def get_status(access: Operator) -> Status:
    """As `annalis status`: the store, the relay, projections, consumers, workers and stuck runs."""
    return Status.model_validate(await examine(access.runtime, access.tenants))


@router.get("/projections")
async def list_projections(access: Operator) -> Page[ProjectionState]:
    return Page(items=[ProjectionState(**each._asdict()) for each in await access.runtime.projections.status()])


@router.post("/projections/{name}/rebuild")
async def rebuild_projection(access: Annotated[Access, allow(reach="log")], name: PathId) -> ProjectionState:
    """Build it again from the log, and answer when that is done. It goes on if the caller leaves."""
    await access.service.detached(access.runtime.rebuild(name))
    return next(each for each in (await list_projections(access)).items if each.name == name)
