"""The harness: a definition, a driver and the host's rules, compiled to one agent whose runs are submitted."""

import asyncio
from collections.abc import Coroutine, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial
from typing import Any, Self

from annalis.agent import Agent
from annalis.cost_options import TokenBudgets
from annalis.harness.binding import Binding
from annalis.harness.definition import HarnessDefinition, check_list
from annalis.harness.drivers import HarnessDriver
from annalis.harness.handle import HarnessHandle, HarnessOutcome, HarnessSessionConflict, state_of
from annalis.harness.leading import keep_leading
from annalis.harness.resources import Resources
from annalis.harness.rules import CompletionPolicy, ContextPolicy, Grants, HarnessBudgets
from annalis.kernel.callables import resolved
from annalis.kernel.core.admission import check_user
from annalis.kernel.errors import AgentError, ErrorCode, InvalidInput
from annalis.kernel.events import RunMode
from annalis.kernel.ids import DEFAULT_TENANT, Stream, checked_id, mint
from annalis.kernel.messages import Input
from annalis.kernel.policy import ExecutionPolicy
from annalis.options import ResumeOptions
from annalis.providers.factory import provider_of
from annalis.providers.model import ChatModel
from annalis.registry import enrol
from annalis.runs import Runs
from annalis.runtime import Runtime, default_runtime

Policies = ExecutionPolicy | Sequence[ExecutionPolicy] | None


class HarnessRuntime:
    """It owns its abilities' resources. The runtime, and any agent that its driver was given, are borrowed."""

    def __init__(
        self,
        *,
        definition: HarnessDefinition,
        driver: HarnessDriver,
        grants: Grants | None = None,
        budgets: HarnessBudgets | None = None,
        execution_policy: Policies = None,
        context_policy: ContextPolicy | None = None,
        completion_policy: CompletionPolicy | None = None,
        runtime: Runtime | None = None,
    ) -> None:
        grants, budgets = Grants() if grants is None else grants, HarnessBudgets() if budgets is None else budgets
        given = (definition, HarnessDefinition), (driver, HarnessDriver), (grants, Grants), (budgets, HarnessBudgets)
        for value, kind in given:
            if not isinstance(value, kind):
                raise InvalidInput(f"A harness takes a {kind.__name__}, not {value!r:.80}.")
        if not all(each is None or callable(each) for each in (context_policy, completion_policy)):
            raise InvalidInput("context_policy and completion_policy must be functions.")
        granted = definition.models if grants.model_roles is None else grants.model_roles
        if unknown := {*granted} - definition.models.keys():
            raise InvalidInput(f"The model role {min(unknown)!r} is granted, and the definition has none of that name.")
        roles = {role: provider_of(model) for role, model in definition.models.items() if role in granted}

        lent = driver.borrowed.options.runtime if driver.borrowed else (driver.options or {}).get("runtime")
        self.definition, self.runtime = definition, runtime or lent or default_runtime()
        self._driver, self._resources, self._roles = driver, Resources(definition), roles
        self._tasks: set[asyncio.Task[HarnessOutcome]] = set()
        binding = Binding(
            self.runtime, grants, budgets, roles, context_policy, completion_policy, bool(driver.function)
        )
        self.agent = self._compile(binding, [*binding.policies(), *_listed(execution_policy)])
        """What it all comes down to. Give this to a `Worker` or a server."""

    async def start(
        self,
        input: Input,
        *,
        session_id: str | None = None,
        tenant_id: str = DEFAULT_TENANT,
        user_id: str | None = None,
        run_id: str | None = None,
        run_mode: RunMode = "execute",
        deadline: datetime | timedelta | float | None = None,
        deps: Any = None,
    ) -> HarnessHandle:
        """Store a run, and drive it in the background. With the same `run_id`, it is the same run."""
        found = run_id is not None and await self.runtime.runs._find(checked_id("run_id", run_id), tenant_id)
        if found:
            await self.get(found[1], tenant_id=tenant_id, user_id=user_id)  # It may be another agent's.
        if session_id is None:
            session_id = found[0] if found else mint("ses")
        submission = {"run_id": run_id, "run_mode": run_mode, "deadline": deadline, "on_busy": "reject"}
        options: ResumeOptions = {"user_id": user_id, "deps": deps}
        return await self._submit(input, Stream.session(session_id, tenant_id), options, submission, bool(found))

    async def get(
        self, run_id: str, *, tenant_id: str = DEFAULT_TENANT, user_id: str | None = None, deps: Any = None
    ) -> HarnessHandle:
        """The handle of a run that any process started."""
        run = await self.runtime.runs.get(run_id, tenant_id=tenant_id)
        if run.agent != self.agent.name or run.parent_run_id:
            raise AgentError(ErrorCode.NOT_FOUND, f"Run {run_id} is not one of the harness {self.agent.name!r}.")
        check_user(await state_of(self, stream := Stream.session(run.session_id, tenant_id)), user_id)
        return HarnessHandle(self, stream, run_id, {"user_id": user_id or run.user_id, "deps": deps})

    async def close(self) -> None:
        """Release its resources. It refuses while it drives a run, and leaves waiting runs as they are."""
        if any(not task.done() for task in self._tasks):
            message = f"The harness {self.agent.name!r} is driving a run. Wait for its result, or cancel it."
            raise AgentError(ErrorCode.CONFLICT, message)
        await self.agent.close()
        for role, provider in self._roles.items():
            if isinstance(self.definition.models[role], str) and isinstance(provider, ChatModel):
                await provider.release()
        await self._resources.close()

    async def __aenter__(self) -> Self:
        await self._resources.open()
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        """Wait for its runs or, after an error, let them go for another process to take up."""
        while self._tasks:
            if error and (parts := self.runtime._parts.if_open):
                await parts.engine.cancel_drivers("Its harness was closed.", self.agent._made)
            if self._tasks:
                await asyncio.wait(self._tasks, timeout=0.05 if error else None)
        if error is None:
            await self.agent.__aexit__(None, None, None)  # For the runs that a worker or a server drives.
            return await self.close()
        try:
            return await self.close()
        except AgentError as refusal:
            return error.add_note(f"The harness {self.agent.name!r} is left open. {refusal.message}")

    def _compile(self, binding: Binding, policies: list[ExecutionPolicy]) -> Agent:
        options, borrowed = self._driver.options_for(self.definition, binding), self._driver.borrowed

        async def deps(tenant_id: str, user_id: str | None) -> Any:
            await self._resources.open()  # A worker calls nothing else before it drives a run.
            return await resolved(options.deps(tenant_id, user_id)) if options.deps else None

        changed = replace(
            options,
            name=self.definition.name,
            execution_policy=[*policies, *_listed(options.execution_policy)],
            invocation_state={**(options.invocation_state or {}), "resources": self._resources.values},
            state=borrowed._first_state if borrowed else options.state,
            session_manager=None,
            register=False,
            runtime=self.runtime,
        )
        agent = borrowed._remade(**vars(changed)) if borrowed else Agent(changed)
        bound = binding.bind(agent._blueprint, answers=True)
        binding.check(bound)
        caps = [*bound.accounting.caps, *TokenBudgets(max_tokens=binding.budgets.max_tokens).budget().caps()]
        agent._made = replace(bound, accounting=replace(bound.accounting, caps=caps))
        keep_leading(agent)
        agent.options = replace(agent.options, deps=deps, register=options.register or bool(borrowed))
        enrol(agent)  # Only now that it is bound.
        if borrowed:
            borrowed._is_part = True  # Or a server that discovers agents would offer it without the rules.
        return agent

    async def _submit(
        self, input: Input, stream: Stream, options: ResumeOptions, submission: dict[str, Any], again: bool = False
    ) -> HarnessHandle:
        await self._resources.open()
        check_user(state := await state_of(self, stream), user_id := options.get("user_id"))
        if not again and state.active and state.active.suspended == "question" and not state.active.woken:
            raise HarnessSessionConflict(stream.id)  # The input would be taken for the answer.
        submit = partial(self._runs.submit, session_id=stream.id, tenant_id=stream.tenant, user_id=user_id)
        try:
            run_id = await submit(self.agent.name, input, **submission)
        except AgentError as error:
            if error.code == ErrorCode.SESSION_BUSY:
                raise HarnessSessionConflict(stream.id) from None
            raise
        handle = HarnessHandle(self, stream, run_id, options)
        await handle._go_on()
        return handle

    @property
    def _runs(self) -> Runs:
        return Runs(self.runtime._parts, self.agent._blueprint.chain.input_redactors)

    def _spawn(self, work: Coroutine[Any, Any, HarnessOutcome]) -> asyncio.Task[HarnessOutcome]:
        def forget(task: asyncio.Task[HarnessOutcome]) -> None:
            self._tasks.discard(task)
            if not task.cancelled():
                task.exception()  # The next `result` tries again, and raises what it meets.

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(forget)
        return task


def _listed(policies: Policies) -> list[ExecutionPolicy]:
    listed = [policies] if isinstance(policies, ExecutionPolicy) else policies or []
    check_list("execution_policy", listed, ExecutionPolicy)
    return list(listed)
