"""Workflows: steps in a fixed arrangement, each of whose results is an event."""

from annalis.workflows.steps import (
    AgentStep,
    ConditionStep,
    FunctionStep,
    GraphStep,
    ParallelStep,
    RepeatStep,
    SignalStep,
    SleepStep,
    Step,
)
from annalis.workflows.walk import StepResult
from annalis.workflows.workflow import Workflow, WorkflowResult

__all__ = [
    "AgentStep",
    "ConditionStep",
    "FunctionStep",
    "GraphStep",
    "ParallelStep",
    "RepeatStep",
    "SignalStep",
    "SleepStep",
    "Step",
    "StepResult",
    "Workflow",
    "WorkflowResult",
]
