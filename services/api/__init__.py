"""The HTTP API and the console."""

from annalis.services.api.gate import Limits
from annalis.services.api.principals import Principal, Tokens
from annalis.services.api.service import Service

__all__ = ["Limits", "Principal", "Service", "Tokens"]
