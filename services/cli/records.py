"""The commands that prove, copy and move the record."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from annalis import Checkpoint, InvalidInput, verify_export
from annalis.kernel.actors import actor_or_user
from annalis.services.cli.listings import require_session
from annalis.services.cli.output import Exit, Json, note, progress_bar, report
from annalis.services.cli.target import DEFAULT, Target


async def verify(
    session: str | None = None,
    /,
    *,
    checkpoint: Path | None = None,
    public_key: Path | None = None,
    derived: bool = False,
    file: Path | None = None,
    json: Json = False,
    target: Target = DEFAULT,
) -> Exit:
    """Check the hash chains and blobs, and name the first broken event.

    Parameters
    ----------
    checkpoint
        A file from `annalis checkpoint`. With it, a cut tail, a dropped session and a rewritten chain show too.
    public_key
        The PEM file of the Ed25519 key that must have signed the checkpoint.
    derived
        Also compare snapshots and projections with the log.
    file
        Check this export, and no store.
    """
    against = checkpoint and Checkpoint.load(checkpoint)
    whose = "every tenant" if not against or against.tenant_id is None else f"the tenant {against.tenant_id!r}"
    if against and target.tenant not in (None, against.tenant_id):
        raise InvalidInput(f"The checkpoint is of {whose}. Leave out --tenant.")
    if file:
        if session is not None or derived or target.tenant is not None:
            raise InvalidInput("--file checks the whole export. It takes no SESSION, --tenant or --derived.")
        found = await verify_export(file, checkpoint=against, public_key=public_key)
    else:
        async with target.reading() as runtime:
            with progress_bar("Verifying") as on_progress:
                found = await runtime.verify(
                    session,
                    checkpoint=against,
                    public_key=public_key,
                    derived=derived,
                    tenant_id=target.tenants(session),
                    on_progress=on_progress,
                )
    signature = "Its signature holds." if public_key else "No signature was checked: that takes --public-key."
    matches = f" They match the checkpoint of {whose}. {signature}" * bool(found and checkpoint)
    agree = " Snapshots and projections agree with them." * bool(found and derived)
    report({"ok": found.ok, **asdict(found)}, f"{found}{matches}{agree}", json)
    return Exit.DONE if found else Exit.FAILED


async def checkpoint(*, key: Path | None = None, json: Json = False, target: Target = DEFAULT) -> None:
    """Verify the log, and print a digest of it as one line of JSON, to keep elsewhere.

    Parameters
    ----------
    key
        Sign it with this Ed25519 private key, a PEM file.
    """
    async with target.reading() as runtime:
        with progress_bar("Verifying") as on_progress:
            made = await runtime.checkpoint(private_key=key, tenant_id=target.tenants(), on_progress=on_progress)
    print(made.model_dump_json(ensure_ascii=True))


async def export(
    session: str | None = None, /, *, output: Path | None = None, json: Json = False, target: Target = DEFAULT
) -> None:
    """Write the log, or a session and those that it was forked from, as JSON Lines.

    Parameters
    ----------
    output
        A new file, for its owner alone. Default: standard output.
    """
    async with target.reading() as runtime:
        await require_session(runtime, session, target)
        with progress_bar("Exporting") as on_progress:
            events = await runtime.export(
                output or sys.stdout.buffer,
                session_id=session,
                tenant_id=target.tenants(session),
                on_progress=on_progress,
            )
    if output:
        report({"events": events, "file": str(output)}, f"Exported {events:,} events to {output}.", json)


async def import_(
    file: Annotated[str, Parameter(allow_leading_hyphen=True)],
    /,
    *,
    session: str | None = None,
    json: Json = False,
    target: Target = DEFAULT,
) -> None:
    """Add what the store lacks of an export, or of chat transcripts: all of it, or nothing.

    Parameters
    ----------
    file
        A path, or - for standard input.
    session
        The id for a transcript. Default: the file's name.
    """
    runtime = target.runtime()  # Not opened yet, so a file that is missing makes no store.
    try:
        found = await runtime.import_file(
            sys.stdin.buffer if file == "-" else file, session_id=session, tenant_id=target.tenants()
        )
    finally:
        await runtime.close()
    for warning in found.warnings:
        note(warning)
    which = f"session {found.sessions[0]!r}" if len(found.sessions) == 1 else f"{len(found.sessions):,} sessions"
    report(found, f"Imported {found.events:,} events of {which}; {found.skipped:,} were there already.", json)


async def fork(
    session: str,
    /,
    *,
    at: int | None = None,
    new_id: str | None = None,
    json: Json = False,
    target: Target = DEFAULT,
) -> None:
    """Start a session that goes on from a point in another, and print its id.

    Parameters
    ----------
    at
        The seq of the last event that it inherits. Default: the latest.
    new_id
        Its id. Default: a random one.
    """
    async with target.writing() as runtime:
        made = await runtime.sessions.fork(
            session, at, new_id=new_id, actor=actor_or_user(None), tenant_id=target.tenant_id
        )
    report({"session_id": made}, made, json)
