"""A harness's agent leads its runs. As a copy, or as part of another agent, it would work without some of its rules."""

from functools import cache
from typing import Any, NoReturn, cast

from annalis.agent import Agent
from annalis.kernel.errors import InvalidInput


class _Leading(Agent):
    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_is_part":  # Whatever takes an agent as a member, a step, a sub-agent or a target marks it so.
            self._remade()
        super().__setattr__(name, value)

    def _remade(self, **fields: Any) -> NoReturn:
        raise InvalidInput(
            f"The harness {self.name!r} can be neither copied nor part of another agent: its rules hold only for "
            "runs that it leads. Put the others inside it, or start it from a tool."
        )


def keep_leading(agent: Agent) -> None:
    agent.__class__ = _leading(cast(type, type(agent)))


@cache
def _leading(kind: type[Agent]) -> type[Agent]:
    """It stays an agent, a team or a workflow."""
    return type(kind.__name__, (_Leading, kind), {})
