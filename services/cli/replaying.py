"""The `replay` command. It calls no model and no tool, and never creates or changes a store."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from annalis import InvalidInput
from annalis.bus.snapshot import SessionSnapshot
from annalis.kernel.arguments import counted
from annalis.kernel.ids import Stream
from annalis.kernel.messages import ChatMessage
from annalis.kernel.requests import RecordedRequest
from annalis.observability import printable
from annalis.services.cli.checking import check_session
from annalis.services.cli.output import Exit, Json, complain, one_line, print_json, report, say, strict_json
from annalis.services.cli.target import DEFAULT, Target
from annalis.services.report import text
from annalis.services.report.audit import audit
from annalis.services.report.file import check_place, save
from annalis.services.report.page import page
from annalis.services.report.story import Story
from annalis.services.report.tree import Tree
from annalis.services.transcript import Line

_CLASHES = (("request", "at"), ("request", "html"), ("check", "at"), ("check", "request"), ("check", "html"))


async def replay(
    session: str,
    /,
    *,
    at: int | None = None,
    request: int | None = None,
    html: Path | None = None,
    check: str | None = None,
    agent: str | None = None,
    json: Json = False,
    target: Target = DEFAULT,
) -> Exit:
    """Tell what happened in a session and in its child runs, from their events alone.

    Parameters
    ----------
    at
        Stop after the event with this seq, and show the state there.
    request
        Show exactly what the model was given in the latest request up to this seq.
    html
        Write a self-contained report to this file.
    check
        Run this APP against the recorded replies and results, and name the first difference.
    agent
        The agent of the APP that --check runs.
    """
    given = {"at": at, "request": request, "html": html, "check": check}
    for one, other in _CLASHES:
        if given[one] is not None and given[other] is not None:
            raise InvalidInput(f"--{one} and --{other} cannot be combined.")
    if check is not None:
        return await check_session(check, session, agent, json, target)
    if agent is not None:
        raise InvalidInput("--agent needs --check APP.")
    for name, seq in (("--at", at), ("--request", request)):
        if seq is not None:
            counted(name, seq, 1)
    if html:
        check_place(html)
    async with target.reading() as runtime:
        if request is not None:
            sent = await runtime.sessions.request(session, request, tenant_id=target.tenant_id)
            say(strict_json(_plain(sent)) if json else "\n".join(_request_text(sent)))
            return Exit.DONE
        snapshot = None if at is None else await runtime.sessions.at(session, at, tenant_id=target.tenant_id)
        story = Tree(runtime, Stream.session(session, target.tenant_id), at)
        return await (_write(story, snapshot, html, json) if html else _print(story, snapshot, json))


async def _print(story: Story, snapshot: SessionSnapshot | None, json: bool) -> Exit:
    async for line in story.lines():
        if json:
            print_json(line)
        else:
            print(printable(str(line)))  # `say` would flush each line.
    total = story.total()
    report(total, str(total), json)
    awaited = story.teller.awaited(snapshot.run_id) if snapshot else []
    if snapshot and json:
        line = Line(total.seq, total.time, snapshot.run_id, None, "snapshot", text.run_state(snapshot, awaited))
        say(strict_json(_plain(asdict(line)) | {"snapshot": _plain(snapshot)}))
    elif snapshot:
        say("\n".join(_state_text(snapshot, awaited)))
    return Exit.DONE


async def _write(story: Story, snapshot: SessionSnapshot | None, path: Path, json: bool) -> Exit:
    found = await audit(story, snapshot)
    save(path, page(found))
    report({"file": str(path), "ok": not found.problems, "problems": found.problems}, f"Wrote {path}.", json)
    for problem in found.problems:
        complain(problem)
    return Exit.FAILED if found.problems else Exit.DONE


def _request_text(request: RecordedRequest) -> Iterator[str]:
    purpose = f" for {request.purpose}" if request.purpose else ""
    yield one_line(f"The request of event {request.seq}, to {request.model}{purpose} ({request.attempt_id})")
    if request.withheld:
        yield text.WITHHELD
    yield from _messages(request.messages)
    for tool in request.tools:
        yield _part(text.tool_heading(tool), text.tool_body(tool))
    if request.response_format:
        yield _part(text.format_heading(request.response_format), text.json_text(request.response_format.schema))


def _state_text(snapshot: SessionSnapshot, awaited: list[str]) -> Iterator[str]:
    yield f"\nThe state after event {snapshot.seq}"
    yield one_line(text.run_state(snapshot, awaited))
    yield from _messages(snapshot.messages)
    for id_, draft in snapshot.drafts.items():
        yield _part(f"draft {id_}", draft)
    for key, value in snapshot.state.items():
        yield _part(f"value {key}", text.json_text(value))


def _messages(messages: list[ChatMessage]) -> Iterator[str]:
    for index, message in enumerate(messages):
        yield _part(f"[{index}] {text.message_heading(message)}", text.message_body(message))


def _part(heading: str, body: str) -> str:
    """The body is indented, so that none of it can pass for a heading."""
    return f"\n{one_line(heading)}\n    " + body.replace("\n", "\n    ")


def _plain(record: object) -> Any:
    """Messages get the same form as in `events --json`."""
    return TypeAdapter(type(record)).dump_python(record, mode="json")
