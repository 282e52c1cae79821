"""The `replay` command. It never creates or changes a store."""

from annalis.services.cli.listings import require_session
from annalis.services.cli.output import Json, report
from annalis.services.cli.target import DEFAULT, Target
from annalis.services.transcript import transcript


async def replay(session: str, /, *, json: Json = False, target: Target = DEFAULT) -> None:
    """Tell what happened in a session, from its events alone."""
    async with target.reading() as runtime:
        await require_session(runtime, session, target)
        async for line in transcript(runtime.events(session, tenant_id=target.tenant_id)):
            report(line, str(line), json)
