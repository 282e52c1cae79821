"""A session's key-value state, as tools and middleware use it."""

import json
from collections.abc import Mapping
from typing import Any, cast

from annalis.kernel.ambient import SCOPE
from annalis.kernel.errors import InvalidInput
from annalis.kernel.events import StateChanged
from annalis.kernel.log.record import Prepared, prepare
from annalis.kernel.values import copied, pack, unpack


class AgentState:
    """JSON values and bytes that belong to a session, are stored, and are never sent to the model.

    Changes are committed with the outcome of the call that made them. `get` returns copies: use `set` to change one.
    """

    def __init__(self, values: Mapping[str, Any] | None = None) -> None:
        self.changes = 0
        """How many have been made through this object."""
        self._values: dict[str, Any] = {}
        self._unsaved: dict[str, Prepared] = {}
        self._erasures: int | None = None
        for key, value in (values or {}).items():
            self.set(key, value)

    def get(self, key: str | None = None, default: Any = None) -> Any:
        """The value of `key`, or all values."""
        if key is None:
            return {name: copied(value) for name, value in list(self._values.items())}
        return copied(self._values[key]) if key in self._values else default

    def set(self, key: str, value: Any) -> None:
        """Raises `ValueError` for a value that would not read back as it is."""
        if not isinstance(key, str):
            raise InvalidInput(f"A state key must be a string, not {key!r:.80}.")
        try:
            pack(value, convert=False)
        except InvalidInput as error:
            raise InvalidInput(f"State {key!r}: {error}", cast(Any, error.code)) from None
        self._change(prepare(StateChanged(key=key, value=value), f"State {key!r}"))

    def delete(self, key: str) -> None:
        self._change(prepare(StateChanged(key=key, deleted=True)))

    def to_json(self) -> dict[str, Any]:
        """All values, in strict JSON."""
        return cast(dict[str, Any], pack(self._values))

    @classmethod
    def from_json(cls, data: Mapping[str, Any] | str) -> "AgentState":
        return cls(unpack(json.loads(data) if isinstance(data, str) else dict(data)))

    def __repr__(self) -> str:
        return f"AgentState({self._values!r})"

    def take_changes(self) -> list[Prepared]:
        """For the driver: the events that record what changed since it last asked."""
        return [self._unsaved.pop(key) for key in list(self._unsaved)]

    def take_as_seeds(self) -> list[Prepared]:
        """For an agent: the events that give a new session these values. A stored session keeps its own."""
        self._unsaved.clear()
        return AgentState(self._values).take_changes()

    def rebase(self, stored: Mapping[str, Any], erasures: int) -> None:
        """For the driver: continue from the session's stored values, keeping changes that are not yet recorded.

        After an erasure those may be from the run that it cancelled, so they go.
        """
        if self._erasures not in (None, erasures):
            self._unsaved.clear()
        self._values, self._erasures = dict(stored), erasures
        for change in list(self._unsaved.values()):
            self._change(change)

    def notice_erasures(self, stored: Mapping[str, Any], erasures: int) -> None:
        if self._erasures not in (None, erasures):
            self.rebase(stored, erasures)

    def start_again(self, stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
        """For an agent that moves to a session with the values `stored`."""
        self._values, self._unsaved, self._erasures = dict(stored), {}, 0
        for key in stored.keys() - wanted.keys():
            self.delete(key)
        for key, value in wanted.items():
            if key not in stored or pack(value) != pack(stored[key]):
                self.set(key, value)

    def _change(self, change: Prepared) -> None:
        scope = SCOPE.get()
        if scope and scope.caller.state is self and scope.state.erasures < (self._erasures or 0):
            return  # From a tool that has outlived its erased run.
        event = cast(StateChanged, change.data)
        if event.deleted:
            self._values.pop(event.key, None)
        else:
            self._values[event.key] = event.value
        self._unsaved[event.key] = change
        self.changes += 1
