"""`annalis serve`, and its tokens."""

import asyncio
import gc
import os
import secrets
import socket
from contextlib import nullcontext, suppress
from typing import Annotated, Literal

from cyclopts import Parameter

from annalis import AgentError, ErrorCode, InvalidInput, Registry
from annalis.kernel.errors import describe
from annalis.roster import Roster
from annalis.services.cli.ages import age_of
from annalis.services.cli.apps import UserApp
from annalis.services.cli.output import Json, note, report, say
from annalis.services.cli.serving import on_stop
from annalis.services.cli.target import DEFAULT, Target

_LINGER_SECONDS = 5


def serve(
    app: Annotated[
        str | None, Parameter(help="module[:attribute] or file.py[:attribute]: the agents to serve.")
    ] = None,
    /,
    *,
    port: int = 8000,
    host: str = "127.0.0.1",
    origin: list[str] | None = None,
    concurrency: int = 100,
    grace: float = 30,
    read_only: bool = False,
    target: Target = DEFAULT,
) -> None:
    """Serve the HTTP API and the console, and work for APP's agents. The token is ANNALIS_TOKEN, else a new one.

    Parameters
    ----------
    port
        Default: 8000. With 0, a free one.
    host
        Default: 127.0.0.1. For any other, put TLS in front of it.
    origin
        Let pages of this origin call it, such as https://app.example.com. It can be repeated.
    concurrency
        The most runs at once. Default: 100.
    grace
        Seconds that calls get to end after SIGTERM. Default: 30.
    read_only
        Never change the store. It cannot go with APP.
    """
    import uvicorn

    from annalis.services.api import Service
    from annalis.services.api.connection import guarded

    target.refuse_tenant("serve")
    if read_only and app:
        raise InvalidInput("Agents write to the store, so --read-only cannot go with APP.")
    target.export()
    gc.freeze()  # A full collection would go through all that was imported, while every stream waits.
    loaded = UserApp.load(app, target) if app else None
    agents = loaded.served() if loaded else Roster((), target.runtime(read_only))
    runtime = agents.runtime
    token = (given := os.getenv("ANNALIS_TOKEN")) or secrets.token_urlsafe(32)
    service = Service(agents, token=token, origins=origin or (), concurrency=concurrency, grace_seconds=grace)
    config = uvicorn.Config(
        service.app,
        http=guarded(service.limits),
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        timeout_graceful_shutdown=_LINGER_SECONDS,
        server_header=False,
    )

    class Server(uvicorn.Server):
        capture_signals = nullcontext  # type: ignore[assignment]

    def stop() -> None:
        service.stop()
        server.should_exit = True

    async def run(listener: socket.socket) -> None:
        on_stop(stop)
        service.on_failure = stop
        async with runtime, service:
            shown = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}.get(host, f"[{host}]" if ":" in host else host)
            say(f"http://{shown}:{listener.getsockname()[1]}/" + ("" if given else f"#token={token}"))
            note(f"Serving {', '.join(service.agents) or 'the log'}. Ctrl-C stops it.")
            if not (loaded and isinstance(loaded.source, Registry)):  # A frozen agent in a cycle would never leave it.
                gc.freeze()
            await server.serve([listener])

    server = Server(config)
    with _listening(host, port) as listener:
        _allow_many_sockets()
        asyncio.run(run(listener))
    if service.failure:
        raise AgentError(ErrorCode.ABORTED, f"A part of the service died: {describe(service.failure)}")


def token(
    *,
    role: list[Literal["user", "approver", "auditor", "admin"]],
    user: str | None = None,
    actor: str = "",
    valid_for: str = "30d",
    all_tenants: bool = False,
    json: Json = False,
    target: Target = DEFAULT,
) -> None:
    """Print a token for one tenant (--tenant, else the default one), signed with ANNALIS_TOKEN.

    Parameters
    ----------
    role
        It can be repeated.
    user
        Confine it to this user's sessions. The role `user` needs that.
    actor
        The name under which its decisions are recorded. Default: its user, or else its role.
    valid_for
        A number and s, m, h, d or w. Default: 30d.
    all_tenants
        Let it reach every tenant.
    """
    from annalis.services.api.principals import Principal, Tokens

    if not (secret := os.getenv("ANNALIS_TOKEN")):
        raise InvalidInput("Set ANNALIS_TOKEN, here and for `annalis serve`. Make one with: openssl rand -hex 32")
    if all_tenants and target.tenant is not None:
        raise InvalidInput("Give either --tenant or --all-tenants.")
    principal = Principal(role, None if all_tenants else target.tenant_id, user, actor)
    made = Tokens(secret).issue(principal, age_of("--valid-for", valid_for))
    report({"token": made}, made, json)


def _listening(host: str, port: int) -> socket.socket:
    if not 0 <= port < 65536:
        raise InvalidInput("--port is from 0 to 65535.")
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048
        )
    except OSError as error:
        raise AgentError(ErrorCode.CONFLICT, f"Cannot listen on {host}:{port}: {error.strerror}.") from None
    # Connections inherit it. asyncio would not set it on them, and small writes would wait 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _allow_many_sockets() -> None:
    """Each follower takes a file descriptor, and a shell often allows only 1,024."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))
