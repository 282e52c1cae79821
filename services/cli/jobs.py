"""The commands for the jobs of long-running tools. None of them needs the agent's code."""

from json import loads
from typing import Annotated

from cyclopts import App, Parameter

from annalis import InvalidInput
from annalis.jobs.records import JobStatus
from annalis.services.cli.decisions import Actor
from annalis.services.cli.listings import require_session
from annalis.services.cli.output import Json, listing, report
from annalis.services.cli.target import DEFAULT, Target


async def list_jobs(
    session: str | None = None, *, status: JobStatus | None = None, json: Json = False, target: Target = DEFAULT
) -> None:
    """List jobs, the newest first."""
    async with target.reading() as runtime:
        await require_session(runtime, session, target)
        jobs = await runtime.jobs.list(session, status=status, tenant_id=target.tenants(session))
    listing(jobs, "id tenant_id session_id tool status reason expires_at", json, "There is no such job.")


async def complete(
    handle: str,
    result: str,
    /,
    *,
    parse: Annotated[bool, Parameter(help="The result is JSON, not text.")] = False,
    actor: Actor = None,
    json: Json = False,
    target: Target = DEFAULT,
) -> None:
    """Give a pending or unknown job its result."""
    try:
        value = loads(result) if parse else result
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"The result is not valid JSON: {error}.") from None
    async with target.writing() as runtime:
        await runtime.jobs.complete(handle, value, actor=actor, tenant_id=target.tenant_id)
    report({"id": handle, "status": "done"}, f"Recorded {handle} as done.", json)


async def fail(
    handle: str, message: str = "", /, *, actor: Actor = None, json: Json = False, target: Target = DEFAULT
) -> None:
    """Record that a pending or unknown job failed. The model reads the message."""
    async with target.writing() as runtime:
        await runtime.jobs.fail(handle, message, actor=actor, tenant_id=target.tenant_id)
    report({"id": handle, "status": "failed"}, f"Recorded {handle} as failed.", json)


commands = App(name="jobs", help="List and settle the jobs of long-running tools.", default_command=list_jobs)
commands.command(list_jobs, name="list")
commands.command(complete)
commands.command(fail)
