"""Agents that a program leads: teams, workflows, and whatever else decides without a model of its own."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict

from annalis.cost_options import CostOptions, TokenBudgets
from annalis.kernel.agent_state import AgentState
from annalis.kernel.arguments import refuse_unknown
from annalis.kernel.core.calls import MOST_CHILDREN
from annalis.kernel.core.flow import Program
from annalis.kernel.errors import InvalidInput
from annalis.kernel.models import CompleteOptions, ModelCompletion
from annalis.kernel.policy import ExecutionPolicy
from annalis.kernel.progress import AgentEvents
from annalis.kernel.tools import Tool
from annalis.options import AgentOptions, ApprovalOptions, ProgramOptions, SessionManager
from annalis.runtime import Runtime


class SharedOptions(TypedDict, total=False):
    """Those of an agent that a team and a workflow have too. Policies, limits and prices pass on to their members."""

    description: str
    approval: ApprovalOptions | None
    execution_policy: ExecutionPolicy | Sequence[ExecutionPolicy] | None
    cost: CostOptions | bool | None
    budgets: TokenBudgets | None
    events: AgentEvents | None
    state: AgentState | Mapping[str, Any] | None
    invocation_state: dict[str, Any] | None
    deps: Callable[[str, str | None], Any] | None
    session_manager: SessionManager | None
    register: bool
    runtime: Runtime | None


class _NoModel:
    id = "annalis:program"

    async def complete(self, options: CompleteOptions, /) -> ModelCompletion:
        raise InvalidInput("A team or a workflow has no model of its own. Name one.")


def program_options(
    name: str, label: str, program: Program, tools: Sequence[Tool], shared: SharedOptions
) -> AgentOptions:
    refuse_unknown(shared, SharedOptions)
    return AgentOptions(
        name=name,
        model=_NoModel(),
        system_prompt="",
        tools=tools,
        max_parallel_tools=MOST_CHILDREN,
        program=ProgramOptions(label, program),
        **shared,
    )


def runtime_among(agents: Sequence[Any], shared: SharedOptions) -> SharedOptions:
    """Children run in their root's runtime. With none given, that is the one which they have in common."""
    own = {agent.options.runtime for agent in agents} - {None}
    if shared.get("runtime") is None and len(own) > 1:
        raise InvalidInput("These agents have different runtimes. Say which to use, with runtime=.")
    return {**shared, "runtime": shared.get("runtime") or next(iter(own), None)}
