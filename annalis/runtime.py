"""The runtime: one store, its projections, and its relay to NATS."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncGenerator, Iterable, Sequence
from datetime import datetime
from functools import cached_property
from types import EllipsisType
from typing import TYPE_CHECKING, Self

import annalis
from annalis.approvals import Approvals
from annalis.bus.address import ENVIRONMENT, BusAddress, bus_address
from annalis.intake import Redact, adding, redactors_of
from annalis.kernel.accounting.terms import period_of
from annalis.kernel.actors import actor_or_user
from annalis.kernel.arguments import File, KeyFile, OnProgress
from annalis.kernel.errors import AgentError, ErrorCode, InvalidInput
from annalis.kernel.feed import Selection, feed
from annalis.kernel.ids import ALL_TENANTS, DEFAULT_TENANT, Stream, Tenants, checked_id
from annalis.kernel.log.reading import Event
from annalis.kernel.log.record import prepare_custom
from annalis.kernel.log.sealing import host_keys
from annalis.kernel.stores import StoreAddress
from annalis.kernel.stores.port import refuse_if_read_only
from annalis.kernel.type_filters import satisfiable
from annalis.projections.custom import Projection, checked_projections
from annalis.read_models import Projections
from annalis.restoring import start_generation
from annalis.runs import Runs
from annalis.sessions import Sessions
from annalis.wiring import PROJECTIONS, Settings, Wiring

if TYPE_CHECKING:  # What a run does not need is imported on first use.
    from annalis.budgets import Budgets
    from annalis.costs import Costs
    from annalis.jobs.desk import Jobs
    from annalis.memory.desk import Memories


class Runtime:
    """Where agents keep their log. It opens on first use, and serves any number of threads and event loops.

    Each setting that is left out comes from the environment variable of its name, such as `ANNALIS_STORE`.
    """

    def __init__(
        self,
        store: str | None = None,
        nats: str | BusAddress | None = None,
        lease_seconds: float | None = None,
        *,
        read_only: bool = False,
        projections: Sequence[Projection | type[Projection]] = (),
        redact: Redact | Sequence[Redact] | None = None,
        nats_stream: str | None = None,
        nats_prefix: str | None = None,
        encryption_key: str | bytes | Sequence[str | bytes] | None = None,
    ) -> None:
        if lease_seconds is None:
            lease_seconds = _lease_from_environment()
        if not (isinstance(lease_seconds, int | float) and 0 < lease_seconds < 1e9):
            raise InvalidInput(f"lease_seconds must be a positive number, not {lease_seconds!r}.")
        bus, address = bus_address(nats, nats_stream, nats_prefix), _store_address(store)
        self.store_url = str(address)
        """With its path made absolute, and without any password."""
        self.bus = bus
        """Its NATS servers, stream and subject prefix, if it has any."""
        own = checked_projections(
            projections,
            [
                "ledger_totals",
                "snapshots_cores",
                "memories_lessons",
                "memory_index",
                *(each.name for each in PROJECTIONS),
            ],
        )
        keys = host_keys(os.getenv("ANNALIS_ENCRYPTION_KEY") or None if encryption_key is None else encryption_key)
        self._parts = Wiring(Settings(address, read_only, bus, lease_seconds, own, keys), redactors_of(redact))
        self.sessions = Sessions(self._parts)
        self.runs = Runs(self._parts)
        self.approvals = Approvals(self._parts)
        self.projections = Projections(self._parts)

    @cached_property
    def jobs(self) -> Jobs:
        from annalis.jobs.desk import Jobs

        return Jobs(self._parts)

    @cached_property
    def costs(self) -> Costs:
        from annalis.costs import Costs

        return Costs(self._parts)

    @cached_property
    def budgets(self) -> Budgets:
        from annalis.budgets import Budgets

        return Budgets(self._parts)

    @cached_property
    def memory(self) -> Memories:
        """What agents remember. It searches by keyword; `agent.memory` has that agent's embedder and models."""
        from annalis.memory.desk import Memories

        return Memories(self._parts)

    async def __aenter__(self) -> Self:
        await self._parts()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Cancel the runs that are under way, and publish what NATS lacks. Suspended runs stay as they are."""
        await asyncio.shield(asyncio.wrap_future(self._parts.close()))

    async def drain(self, *, erasing_seconds: float | None = None) -> None:
        """Wait until NATS has every event committed so far, and nothing erased. Raise if that cannot be.

        Deletions that take longer than `erasing_seconds` go on in the background.
        """
        await (await self._parts()).drain(erasing_seconds)

    async def events(
        self,
        session_id: str | None = None,
        *,
        run_id: str | None = None,
        types: str | Iterable[str] | None = None,
        after: int | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        follow: bool = False,
        tenant_id: Tenants = DEFAULT_TENANT,
    ) -> AsyncGenerator[Event, None]:
        """The events that pass every filter, in commit order.

        `types` may end in a wildcard (`"tool.*"`). `after` is a position. `since` is inclusive and `until` is not.
        With `follow`, it waits for more, from any process, until the runtime closes or `until` passes.
        """
        selection = satisfiable(Selection.of(tenant_id, session_id, run_id, types, *period_of(since, until)))
        engine = (await self._parts()).engine
        async for entries in feed(engine.store, engine.watch, selection, after or 0, follow):
            for entry in entries:
                yield entry.event()

    async def emit(
        self,
        type: str,
        data: object = None,
        *,
        session_id: str,
        run_id: str | None = None,
        actor: str | None = None,
        tenant_id: str = DEFAULT_TENANT,
    ) -> None:
        """Record an event of your own in a session. `data` is a mapping, a dataclass or a model."""
        event, run_id = prepare_custom(type, data), None if run_id is None else checked_id("run_id", run_id)
        journal = await (await self._parts()).engine.journals.open(Stream.session(session_id, tenant_id))
        await journal.append(adding(journal.stream, run_id, [event]), actor)

    async def verify(
        self,
        session_id: str | None = None,
        *,
        checkpoint: annalis.Checkpoint | KeyFile | None = None,
        public_key: KeyFile | None = None,
        derived: bool = False,
        tenant_id: Tenants | EllipsisType = ...,
        on_progress: OnProgress | None = None,
    ) -> annalis.VerifyReport:
        """Check the hash chains. The report is true if they hold, and otherwise names the first broken event.

        It covers every tenant, unless it is given one, a session or a `checkpoint` (or its file) of one.
        `derived` compares snapshots and projections too.
        """
        from annalis.auditing import covered, trusted, verify

        if isinstance(against := trusted(checkpoint, public_key), annalis.VerifyReport):
            return against
        return await verify(
            await self._parts(), covered(tenant_id, session_id), session_id, against, derived, on_progress
        )

    async def checkpoint(
        self,
        *,
        private_key: KeyFile | None = None,
        tenant_id: Tenants = ALL_TENANTS,
        on_progress: OnProgress | None = None,
    ) -> annalis.Checkpoint:
        """Verify the log, and return a digest of it to keep elsewhere. `private_key` is a PEM file to sign it with."""
        from annalis.auditing import take_checkpoint

        made = await take_checkpoint((await self._parts()).store, tenant_id, on_progress)
        return made if private_key is None else made.signed(private_key)

    async def export(
        self,
        file: File,
        *,
        session_id: str | None = None,
        tenant_id: Tenants | EllipsisType = ...,
        on_progress: OnProgress | None = None,
    ) -> int:
        """Write events and blobs as JSON Lines, to a new path or a binary file, and return the number of events.

        It covers every tenant, unless it is given one or a session.
        """
        from annalis.auditing import Scan, covered
        from annalis.transfer import export

        store = (await self._parts()).store
        return await export(store, file, Scan(store, covered(tenant_id, session_id), session_id, on_progress))

    async def import_file(
        self, file: File, *, session_id: str | None = None, actor: str | None = None, tenant_id: Tenants = ALL_TENANTS
    ) -> annalis.ImportReport:
        """Add what the store lacks of an export or of chat transcripts: all of it, or nothing."""
        from annalis.transfer import import_file

        return await import_file(self._parts, file, session_id, tenant_id, actor_or_user(actor))

    async def rotate_key(self, *, actor: str | None = None) -> int:
        """Wrap every session's key with the first of the encryption keys, and return how many were changed."""
        refuse_if_read_only(store := (await self._parts()).store)
        return await store.keys.rotate(actor_or_user(actor))

    async def rebuild(
        self, projection: str | Iterable[str] | None = None, *, on_progress: OnProgress | None = None
    ) -> list[str]:
        """Build some projections, or all, again from the log alone, and return their names. Runs go on meanwhile."""
        projector = (await self._parts()).projector
        wanted = projector.projections if projection is None else projection
        names = [wanted] if isinstance(wanted, str) or not isinstance(wanted, Iterable) else list(dict.fromkeys(wanted))
        for name in names:
            if name not in projector.projections:
                known = ", ".join(projector.projections)
                raise AgentError(ErrorCode.NOT_FOUND, f"There is no projection {name!r}. Choose from: {known}.")
        await projector.rebuild(names, on_progress)
        return names

    async def restored(self, *, actor: str | None = None) -> list[str]:
        """Call this first, and alone, on a store that was restored from a backup.

        It starts a new generation of the log, and holds every open run, whose ids it returns.
        """
        return await start_generation(await self._parts(), actor_or_user(actor))


def _lease_from_environment() -> float:
    try:
        return float(os.getenv("ANNALIS_LEASE_SECONDS") or 15)
    except ValueError:
        raise InvalidInput("ANNALIS_LEASE_SECONDS must be a number.") from None


def _store_address(url: str | None) -> StoreAddress:
    return StoreAddress.parse(os.getenv("ANNALIS_STORE") or None if url is None else url)


_DEFAULTS: dict[tuple[object, ...], Runtime] = {}


def default_runtime() -> Runtime:
    """The runtime that the environment describes, which agents share unless they are given another."""
    key = (_store_address(None), *map(os.getenv, (*ENVIRONMENT, "ANNALIS_ENCRYPTION_KEY")))
    if (runtime := _DEFAULTS.get(key)) is None or runtime._parts.closed:
        runtime = _DEFAULTS[key] = Runtime()
    return runtime
