"""The demo's story. Each claim is checked against the log, the bank's ledger or a process's exit before it is made."""

import asyncio
import json
import os
import signal
from asyncio.subprocess import PIPE, Process
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

from annalis import ALL_TENANTS, AgentError, Event, InvalidInput, Runtime
from annalis.kernel.ids import Stream, encode_token, mint
from annalis.services.demo.bank import LEDGER_VARIABLE, payments
from annalis.services.python_process import python_process
from annalis.services.transcript import transcript

_APP = "annalis.services.demo.shop:agent"
_PATIENCE_SECONDS = 30


async def tell(tenant: str, say: Callable[[str], None]) -> str:
    """Play the story on the runtime that the environment describes, and return its session."""
    if os.getenv("ANNALIS_STORE") == "memory://":
        raise InvalidInput(
            "The demo's processes must share a store, and memory:// dies with one. Use sqlite:///demo.db."
        )
    stream = Stream.session(mint("demo"), tenant)
    with NamedTemporaryFile(prefix="annalis-ledger-") as ledger:
        async with Runtime() as runtime:
            await Story(runtime, tenant, stream.id, Path(ledger.name), say).play()
    return stream.id


@dataclass(frozen=True)
class Story:
    runtime: Runtime
    tenant: str
    session: str
    ledger: Path
    say: Callable[[str], None]

    async def play(self) -> None:
        if bus := self.runtime.bus:
            await self.runtime.drain()
            subject = f"{bus.prefix}.{encode_token(self.tenant)}.{self.session}.>"
            who, program = "A plain NATS client", [str(Path(__file__).with_name("nats_consumer.py")), subject]
        else:
            who, program = "A follower of the store", ["-m", f"{__package__}.store_consumer", self.tenant, self.session]
        self.say("The model is scripted and the bank is a file. The processes, the kill and the log are real.")
        async with self._process(*program) as consumer:
            await self._ask()
            await self._crash()
            await self._recover()
            await self._hear(who, consumer)
        await self._audit()

    async def _ask(self) -> None:
        self.say("\n1. A customer asks for a refund")
        _, outcome = await self._annalis("run", _APP, "Please refund order 7.", "--session", self.session)
        self._claim(outcome.get("reason") == "approval", "The run is suspended for approval, and its process has ended")
        self._claim(not payments(self.ledger), "The bank has paid nothing")
        request = outcome["pending"][0]
        await self.runtime.approvals.approve(request["id"], actor="demo-operator", tenant_id=self.tenant)
        decision = (await self._events())[-1]
        self._claim(
            decision.type == "approval.decided", f"{decision.actor} approved refund {json.dumps(request['args'])}"
        )

    async def _crash(self) -> None:
        self.say("\n2. A second process resumes the run, and dies")
        process, _ = await self._annalis("resume", _APP, self.session)
        self._claim(process.returncode == -signal.SIGKILL, f"Process {process.pid} was killed by SIGKILL")
        self._claim(len(payments(self.ledger)) == 1, "The bank had already paid")
        self._claim((await self._events())[-1].type == "tool.started", "The log ends at tool.started, with no result")

    async def _recover(self) -> None:
        self.say("\n3. A third process takes over")
        _, outcome = await self._annalis("resume", _APP, self.session)
        self._claim(outcome.get("reason") == "outcome_unknown", "It reports that the refund's outcome is unknown")
        self._claim(len(payments(self.ledger)) == 1, "It did not pay again")

        self.say("\n4. The operator asks the bank, and a fourth process finishes the run")
        call_id, payment = outcome["pending"][0]["id"], payments(self.ledger)[0]
        self._claim(payment.key == call_id, f"The ledger has a payment under the idempotency key {call_id}")
        result = f"Paid {payment.amount:.2f} for order {payment.order}."
        await self.runtime.runs.reconcile(call_id, "done", result=result, actor="demo-operator", tenant_id=self.tenant)
        _, outcome = await self._annalis("resume", _APP, self.session)
        self._claim(result in outcome.get("text", ""), f"Reconciled as done, the run answers {outcome.get('text')!r}")
        self._claim(len(payments(self.ledger)) == 1, "The bank has paid exactly once")
        self._claim(len(await self._events("model.requested")) == 2, "The model was called twice: once for each reply")

    async def _hear(self, who: str, consumer: Process) -> None:
        self.say("\n5. Another process has followed along")
        logged = [f"{event.position} {event.hash}" for event in await self._events()]
        seen = (await _output(consumer)).splitlines()
        self._claim(seen == logged, f"{who} (process {consumer.pid}) saw all {len(logged)} events, in order")

    async def _audit(self) -> None:
        self.say(f"\n6. The replay of session {self.session}")
        async for line in transcript(self.runtime.events(self.session, tenant_id=self.tenant)):
            self.say(str(line))
        self.say("\n7. The log is enough")
        before = await self._views()
        names = await self.runtime.rebuild()
        self._claim(await self._views() == before, f"{len(names)} projections, rebuilt from it, give equal results")
        report = await self.runtime.verify(tenant_id=ALL_TENANTS)
        self._claim(report.ok, f"Its hash chains verify. {report}")

    async def _views(self) -> list[object]:
        """What the projections say of the session, to a runtime that remembers nothing."""
        async with Runtime(read_only=True) as fresh:
            queries = (
                *(fresh.sessions.messages, fresh.costs.usage, fresh.approvals.list_pending),
                *(fresh.runs.list, fresh.runs.list_uncertain),
            )
            listed = [info for info in await fresh.sessions.list(tenant_id=self.tenant) if info.id == self.session]
            return [listed, *[await query(self.session, tenant_id=self.tenant) for query in queries]]

    def _claim(self, holds: bool, claim: str) -> None:
        if not holds:
            raise AgentError("DEMO_FAILED", f"The demo failed in session {self.session}. This is not true: {claim}")
        self.say(f"   ok  {claim}")

    async def _events(self, types: str | None = None) -> list[Event]:
        return [event async for event in self.runtime.events(self.session, types=types, tenant_id=self.tenant)]

    async def _annalis(self, *arguments: str) -> tuple[Process, dict[str, Any]]:
        """Run a command to its end, and return what it reported."""
        async with self._process(
            "-m", "annalis.services.cli", *arguments, "--json", f"--tenant={self.tenant}"
        ) as child:
            return child, json.loads(await _output(child) or "{}")

    def _process(self, *arguments: str) -> AbstractAsyncContextManager[Process]:
        """In a group of its own, so that Ctrl-C reaches only the demo, which ends it."""
        return python_process(arguments, {LEDGER_VARIABLE: str(self.ledger)}, stdout=PIPE, process_group=0)


async def _output(process: Process) -> str:
    """Nothing, if the process hangs."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_PATIENCE_SECONDS):
            return (await process.communicate())[0].decode()
    return ""
