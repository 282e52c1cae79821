"""Appending revisions of charges. The originals stay in the log."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any

from annalis.kernel import events as ev
from annalis.kernel.accounting.catalog import PricingCatalog
from annalis.kernel.accounting.pricing import Prices
from annalis.kernel.errors import InvalidInput
from annalis.kernel.log.chain import Write
from annalis.kernel.log.reading import decode_facts, head_of
from annalis.kernel.log.record import prepare
from annalis.kernel.stores.port import Conflict, refuse_if_read_only
from annalis.kernel.usage import TokenUsage, UsageEvidence
from annalis.projections.ledger import Charge
from annalis.projections.ledger_queries import Scope
from annalis.wiring import Parts

_Revise = Callable[[Charge, ev.UsageRecorded, ev.CostAssessed | None], Sequence[ev.EventData]]
_FIGURES = {"amount", "known", "currency", "lines", "missing"}


class Repricing:
    def __init__(self, parts: Parts, catalog: PricingCatalog | None, context: Mapping[str, str], actor: str) -> None:
        self._parts, self._prices, self._context, self._actor = parts, Prices(catalog), context, actor

    async def over(self, scope: Scope, dry_run: bool, on_progress: Callable[[int, int], None] | None) -> int:
        ledger, changed, done = self._parts.ledger, 0, 0
        if not dry_run:
            refuse_if_read_only(self._parts.store)
        count = sum(total.measures["attempts"] for total in await ledger.totals(scope))
        async for page in ledger.pages(scope):
            by_stream: dict[str, list[Charge]] = {}
            for charge, _ in await self._revisions(page, self._repriced):
                by_stream.setdefault(charge.stream, []).append(charge)
            if dry_run:
                changed += sum(map(len, by_stream.values()))
            else:
                appended = await asyncio.gather(*(self._append(own, self._repriced) for own in by_stream.values()))
                changed += sum(map(len, appended))
            if on_progress:
                on_progress(done := done + len(page), max(count, done))
        return changed

    async def correct(self, scope: Scope, usage: TokenUsage, evidence: UsageEvidence | None) -> ev.CostAssessed | None:
        def corrected(charge: Charge, used: ev.UsageRecorded, old: ev.CostAssessed | None) -> list[ev.EventData]:
            kept = evidence or (used.evidence and used.evidence.model_copy(update={"raw": None, "discrepancy": 0}))
            used = used.model_copy(update={"status": "reported", "usage": usage, "evidence": kept, "bound": None})
            new = self._assess(charge, used)
            if old and _by_contract(old) and not (_by_contract(new) if old.rule else self._prices.catalog):
                raise InvalidInput(f"{charge.id} was priced from the catalogue {old.catalog}. Give that as catalog=.")
            return [used, new]

        async for page in self._parts.ledger.pages(scope):
            for event in await self._append(page, corrected):
                if isinstance(event, ev.CostAssessed):
                    return event
        return None

    def _repriced(self, charge: Charge, used: ev.UsageRecorded, old: ev.CostAssessed | None) -> list[ev.EventData]:
        new = self._assess(charge, used)
        if old:
            settled = _by_contract(old) or not old.missing or new.catalog is None
            if (settled and not _by_contract(new)) or old.model_dump(include=_FIGURES) == new.model_dump(
                include=_FIGURES
            ):
                return []
        return [new]

    def _assess(self, charge: Charge, used: ev.UsageRecorded) -> ev.CostAssessed:
        used = used.model_copy(update={"context": {**used.context, **self._context}})
        try:
            return self._prices.assess(used, charge.tenant_id, datetime.fromisoformat(charge.time), charge.revision + 1)
        except ValueError as error:
            raise InvalidInput(f"The charge {charge.id} cannot be priced: {error}.") from error

    async def _revisions(self, page: Sequence[Charge], revise: _Revise) -> list[tuple[Charge, Sequence[ev.EventData]]]:
        ledger, ids = self._parts.ledger, [charge.id for charge in page]
        usage, costs, found = await ledger.events(ids, "usage"), await ledger.events(ids, "cost"), []
        for charge in page:
            used: Any = charge.id in usage and decode_facts(usage[charge.id]).data
            old: Any = decode_facts(costs[charge.id]).data if charge.id in costs else None
            if used and (events := revise(charge, used, old)):
                found.append((charge, events))
        return found

    async def _append(self, charges: Sequence[Charge], revise: _Revise) -> list[ev.EventData]:
        """The charges of one stream are read again behind its head, so no revision is given twice."""
        stream, parts = charges[0].stream, self._parts
        while True:
            write = Write(stream, await head_of(parts.store, stream), self._actor)
            revisions = await self._revisions(await parts.ledger.charges([charge.id for charge in charges]), revise)
            for charge, events in revisions:
                for event in events:
                    write.add(prepare(event), charge.child_runs.rpartition(" ")[2] or charge.run_id or None)
            try:
                await parts.engine.commit(write)
                return [event for _, events in revisions for event in events]
            except Conflict:
                continue


def _by_contract(charge: ev.CostAssessed) -> bool:
    return charge.catalog is not None and not charge.catalog.startswith("genai-prices ")
