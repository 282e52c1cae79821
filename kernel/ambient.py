"""The effect that the running code is part of, for modules that lie below the effects."""

from contextvars import ContextVar
from typing import Any

SCOPE: ContextVar[Any] = ContextVar("scope", default=None)
