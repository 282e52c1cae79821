"""Commands from other services, over NATS. Each is answered after its commit, and is safe to repeat."""

from collections.abc import Awaitable, Callable
from functools import partial
from hashlib import sha256
from typing import Any, NoReturn

from annalis.bus import requests
from annalis.bus.line import Dialler, Line, Outage
from annalis.bus.responder import Asked, Operation, Responder
from annalis.cost_options import CostOptions, accounting_of
from annalis.intake import adding
from annalis.kernel.accounting.tab import Payer, Tab
from annalis.kernel.core.admission import check_user
from annalis.kernel.errors import InvalidInput
from annalis.kernel.ids import Stream, checked_id
from annalis.receipts import append_once
from annalis.runtime import Runtime

_Act = Callable[[Any, str], Awaitable[requests.Done | None]]


async def serve_commands(runtime: Runtime, *, cost: CostOptions | None = None) -> None:
    """Take commands until cancelled. Whoever may publish to a tenant's subjects may give them for that tenant.

    `cost` has the prices for reported usage. Any number of processes may serve one log.
    """
    if runtime.bus is None:
        raise InvalidInput("Commands arrive over NATS, and this runtime has no NATS URL (nats=, ANNALIS_NATS).")
    if not isinstance(cost, CostOptions | None):
        raise InvalidInput(f"cost must be a CostOptions, not a {type(cost).__name__}.")
    operations, dial, outage = (
        _Commands(runtime, cost).operations(),
        Dialler(runtime.bus),
        Outage("The command service"),
    )

    async def serve(line: Line) -> NoReturn:
        # It raises if the stream is another log's, whose commands are not ours to take.
        await runtime.drain(erasing_seconds=0)
        responder = Responder(line)
        try:
            await responder.serve(operations)
            outage.end()
            raise await line.ended()
        finally:
            await responder.close()

    try:
        await dial.insist(serve, outage)
    finally:
        await dial.close()


class _Commands:
    def __init__(self, runtime: Runtime, cost: CostOptions | None) -> None:
        self._runtime, self._cost = runtime, cost

    def operations(self) -> dict[str, Operation]:
        acts: dict[type[requests.Request], _Act] = {
            requests.Submit: self._submit,
            requests.Approve: self._approve,
            requests.Deny: self._deny,
            requests.SendSignal: self._signal,
            requests.Cancel: self._cancel,
            requests.Append: self._append,
            requests.ReportUsage: self._report_usage,
        }
        return {kind.operation: partial(_answer, kind, act) for kind, act in acts.items()}

    async def _submit(self, request: requests.Submit, tenant_id: str) -> requests.Submitted:
        options = request.model_dump(exclude={"agent", "input"})
        run_id = await self._runtime.runs.submit(request.agent, request.input, tenant_id=tenant_id, **options)
        return requests.Submitted(run_id=run_id)

    async def _approve(self, request: requests.Approve, tenant_id: str) -> None:
        await self._runtime.approvals.approve(**dict(request), tenant_id=tenant_id)

    async def _deny(self, request: requests.Deny, tenant_id: str) -> None:
        await self._runtime.approvals.deny(**dict(request), tenant_id=tenant_id)

    async def _signal(self, request: requests.SendSignal, tenant_id: str) -> None:
        await self._runtime.runs.signal(**dict(request), tenant_id=tenant_id)

    async def _cancel(self, request: requests.Cancel, tenant_id: str) -> requests.Cancelled:
        return requests.Cancelled(was_open=await self._runtime.runs.cancel(**dict(request), tenant_id=tenant_id))

    async def _append(self, request: requests.Append, tenant_id: str) -> None:
        await self._runtime.sessions.append(**dict(request), tenant_id=tenant_id)

    async def _report_usage(self, request: requests.ReportUsage, tenant_id: str) -> requests.Charged:
        """The work is done, so there is no intent to record and nothing for a budget to stop."""
        request_id, model = checked_id("request_id", request.request_id), checked_id("model", request.model)
        charge_id = "op_" + sha256(Stream(tenant_id, "request", request_id).key.encode()).hexdigest()[:20]
        session_id, user_id = request.session_id, request.user_id
        stream = (
            Stream(tenant_id, "operation", charge_id) if session_id is None else Stream.session(session_id, tenant_id)
        )
        engine = (await self._runtime._parts()).engine
        journal = await engine.journals.open(stream)
        check_user(journal.state, None if user_id is None else checked_id("user_id", user_id))
        payer = Payer(tenant_id, session_id, user_id=user_id or journal.state.user_id)
        terms = request.model_dump(exclude={"actor"})
        tab = Tab(
            engine.treasury,
            accounting_of(self._cost, None, request.billing_context),
            payer,
            charge_id,
            model,
            lambda events, _: append_once(
                engine, journal, adding(stream, None, events), request.actor, request_id, terms
            ),
        )
        await tab.locate(None)
        tab.meter.observe(request.usage, request.evidence)
        await tab.close("reported")
        return requests.Charged(charge_id=charge_id)


async def _answer(kind: type[requests.Request], act: _Act, asked: Asked) -> bytes:
    return (await act(kind.parse(asked.body), asked.tenant_id) or requests.Done()).model_dump_json().encode()
