"""Harnesses: what an agent is given, what it may use, and what drives it. All of it compiles to ordinary agents."""

from annalis.harness.definition import Ability, HarnessDefinition
from annalis.harness.drivers import HarnessDriver, agent_driver, custom_driver, team_driver, workflow_driver
from annalis.harness.handle import HarnessHandle, HarnessOutcome, HarnessSessionConflict
from annalis.harness.rules import CompletionDecision, Grants, HarnessBudgets
from annalis.harness.runtime import HarnessRuntime
from annalis.harness.services import ExecutionServices

__all__ = [
    "Ability",
    "CompletionDecision",
    "ExecutionServices",
    "Grants",
    "HarnessBudgets",
    "HarnessDefinition",
    "HarnessDriver",
    "HarnessHandle",
    "HarnessOutcome",
    "HarnessRuntime",
    "HarnessSessionConflict",
    "agent_driver",
    "custom_driver",
    "team_driver",
    "workflow_driver",
]
