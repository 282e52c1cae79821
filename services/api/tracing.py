"""FastAPI's own spans and metrics, less what may hold a token or content."""

from fastapi.telemetry import TelemetryConfig
from opentelemetry.trace import get_current_span
from starlette.types import ASGIApp, Receive, Scope, Send

from annalis.services.api.gate import OPEN_PATHS

TELEMETRY: TelemetryConfig = {
    "logs": False,  # They quote exceptions.
    "operation_spans": False,
    "auto_configure": False,  # It would add a second exporter to ours.
    "exclude": lambda scope: scope["path"].endswith(OPEN_PATHS),
}


class QueryHider:
    """FastAPI puts the query on its span. That may hold a search, or a token that a client sent there by mistake."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("query_string"):
            get_current_span().set_attribute("url.query", "REDACTED")
        await self._app(scope, receive, send)
