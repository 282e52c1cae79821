"""`replay --check`: today's agents against a recorded session."""

import sys
from contextlib import redirect_stdout
from dataclasses import asdict

from annalis import Agent
from annalis.services.cli.apps import UserApp
from annalis.services.cli.output import Exit, report
from annalis.services.cli.target import Target


async def check_session(app: str, session: str, agent: str | None, json: bool, target: Target) -> Exit:
    """The session is in `--store` if that is given, and otherwise in the agent's own store."""
    from annalis.testing import check_replay

    loaded = UserApp.load(app, target)
    agents = list(loaded.agents.values())
    if agent is not None or len({each.name for each in agents}) < len(agents):
        chosen: Agent | list[Agent] = loaded.named(agent)
    else:
        chosen = agents
    runtime = None if target.store is None else target.runtime(read_only=True)
    with redirect_stdout(sys.stderr):  # Hooks may print.
        found = await check_replay(chosen, session, runtime=runtime, tenant_id=target.tenant_id)
    report({"ok": bool(found), **asdict(found)}, str(found), json)
    return Exit.DONE if found else Exit.FAILED
