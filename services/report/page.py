"""An audit as one HTML page that loads nothing and runs nothing. All stored text passes through `_safe`."""

from base64 import b64encode
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from hashlib import sha256
from html import escape
from importlib.resources import files
from itertools import groupby

from annalis.bus.snapshot import SessionSnapshot
from annalis.kernel.events import ToolStarted
from annalis.kernel.messages import ChatMessage, MediaBlock
from annalis.observability import printable
from annalis.services.report import text
from annalis.services.report.audit import Audit
from annalis.services.report.requests import RequestNews
from annalis.services.report.story import plural
from annalis.services.transcript import Line, ToldRun, span

OPENING = '<!doctype html>\n<html lang="en"><head><meta charset="utf-8"><meta name="generator" content="Annalis">\n'

_RASTER = frozenset({"image/png", "image/jpeg", "image/gif", "image/webp"})
_ROUTINE = frozenset({"allow", "passed"})
_GOOD = _ROUTINE | {"approved", "done", "released", "completed"}
_BAD = frozenset({"denied", "deny", "blocked", "expired", "failed", "stop"})
_STYLES = {
    **dict.fromkeys(("user", "edited"), "said user"),
    **dict.fromkeys(("assistant", "system", "correction", "reasoning", "aside", "question"), "said"),
    **dict.fromkeys(("call", "result", "provider", "late", "orphan", "state", "event", "planned", "produced"), "data"),
    **dict.fromkeys(("approval", "reconciled", "erasure", "forked", "budget", "cancel", "released"), "ruling"),
    **dict.fromkeys(("handoff", "signal"), "ruling"),
}


def page(audit: Audit) -> Iterator[str]:
    style = files("annalis.services.report").joinpath("style.css").read_text(encoding="utf-8")
    digest = b64encode(sha256(style.encode()).digest()).decode()
    policy = f"default-src 'none'; img-src data:; style-src 'sha256-{digest}'; base-uri 'none'; form-action 'none'"
    yield (
        f'{OPENING}<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>Session {_safe(audit.story.stream.id)}</title><style>{style}</style></head><body><main>\n"
    )
    yield from _summary(audit)
    yield from _decisions(audit.lines)
    yield (
        '<h2>Story</h2><p class="note lead">A request shows what is new since the one before. '
        "<code>annalis replay SESSION --request EVENT</code> prints all of it.</p>"
    )
    numbers, anchored = {id_: number for number, id_ in enumerate(audit.story.teller.runs, 1)}, set[str]()
    children = {each.stream.id: each.teller.runs.get(each.stream.id) for each in audit.story.below()}
    for run, lines in _chapters(audit):
        yield f"<section>{_run_heading(run, numbers[run.id]) if run else '<header><h3>Session</h3></header>'}<ol>"
        for (child, path), stretch in groupby(lines, lambda line: (line.session_id, line.path)):
            yield _child_opening(child, path, children[child]) if child else ""
            for line in stretch:
                place = _anchor(line.seq, child)
                yield _entry(line, place not in anchored, audit.child_requests[child] if child else audit.requests)
                anchored.add(place)
            yield "</ol></li>" * bool(child)
        yield "</ol></section>\n"
    if audit.snapshot:
        yield from _state(audit.snapshot, audit.story.teller.awaited(audit.snapshot.run_id))
    yield "<footer>Told by Annalis from the session's events alone. Times are in UTC.</footer></main></body></html>\n"


def _summary(audit: Audit) -> Iterator[str]:
    story, teller, first, last = audit.story, audit.story.teller, audit.story.first, audit.story.last
    assert first and last
    cost, runs = teller.tally.cost(), teller.runs.values()
    children = [run for each in story.below() for run in each.teller.runs.values()]
    yield f'<p class="over">Session report{f", up to event {story.at}" * bool(story.at)}</p>'
    yield f"<h1>{_safe(story.stream.id)}</h1>"
    if audit.problems:
        found = "".join(f"<p>{_safe(problem)}</p>" for problem in audit.problems)
        yield f'<div class="seal bad"><b>The record does not verify</b>{found}'
    else:
        also = f", and for {plural(len(children), 'child run')}" * bool(children)
        yield f'<div class="seal good"><b>The hash chain verifies</b> for events 1 to {last.seq:,}{also}.'
    yield f"<p>Last hash <code>{_safe(last.hash)}</code></p></div>"
    statuses, lacks = [run.status for run in runs], "; ".join(cost.missing)
    figures = (
        ("Runs", f"{len(runs):,}", ", ".join(f"{statuses.count(each):,} {each}" for each in dict.fromkeys(statuses))),
        ("Duration", span(story.seconds), "from the first event to the last"),
        ("Model attempts", f"{teller.tally.attempts:,}", teller.tally.tokens()),
        ("Cost", cost.amount.replace("at least", "≥"), f"lacks {lacks}" if lacks else "with the latest revisions"),
    )
    yield '<dl class="figures">'
    for name, figure, note in figures:
        yield f"<div><dt>{name}</dt><dd><b>{_safe(figure)}</b>{_safe(note)}</dd></div>"
    facts = {
        "Agents": ", ".join(dict.fromkeys(run.agent for run in (*runs, *children))),
        "Models": ", ".join(teller.tally.models()),
        "User": teller.user_id,
        "Tenant": story.stream.tenant,
        "From": _moment(first.time),
        "To": _moment(last.time),
    }
    yield '</dl><dl class="facts">'
    yield from (f"<div><dt>{name}</dt><dd>{_safe(fact or 'none')}</dd></div>" for name, fact in facts.items())
    yield "</dl>\n"


def _decisions(lines: list[Line]) -> Iterator[str]:
    decided = [line for line in lines if line.verdict]
    notable = [line for line in decided if line.verdict not in _ROUTINE]
    yield "<h2>Decisions</h2>"
    if notable:
        yield f'<details class="decisions"{" open" * (len(notable) <= 30)}>'
        yield f"<summary>{plural(len(notable), 'decision')}</summary>"
        yield "<table><thead><tr><th>Event<th>When<th>Who<th>Verdict<th>What<tbody>"
        for line in notable:
            who = f"<b>{_safe(line.actor)}</b>" if line.actor else f'<span class="note">{_safe(line.kind)}</span>'
            waited = "" if line.seconds is None else f' <span class="note">after {span(line.seconds)}</span>'
            what = line.text if len(line.text) <= 240 else f"{line.text:.240}..."
            where = f'<span class="note">in <bdi>{_safe(" > ".join(line.path))}</bdi>:</span> ' * bool(line.path)
            yield (
                f'<tr><td>{_link(line.seq, line.session_id)}<td class="note">{_moment(line.time)}<td>{who}'
                f"<td>{_badge(line.verdict or '')}<td>{where}<bdi>{_safe(what)}</bdi>{waited}\n"
            )
        yield "</table></details>"
    if routine := len(decided) - len(notable):
        yield f'<p class="note">The story also has {plural(routine, "check")} that a policy or guardrail passed.</p>'
    elif not notable:
        yield '<p class="note">None was recorded.</p>'


def _chapters(audit: Audit) -> list[tuple[ToldRun | None, list[Line]]]:
    """A line of no run stays with the run that was under way, and a child's is with the run that called it."""
    chapters, of_run = list[tuple[ToldRun | None, list[Line]]](), dict[str, tuple[ToldRun | None, list[Line]]]()
    current = None
    for line in audit.lines:
        if line.session_id:
            current = of_run[line.session_id]
        elif run := audit.story.teller.runs.get(line.run_id):
            if run.id not in of_run:
                chapters.append(of_run.setdefault(run.id, (run, [])))
            current = of_run[run.id]
        elif current is None or (current[0] and (current[0].last_seq or line.seq) < line.seq):
            if not chapters or chapters[-1][0]:
                chapters.append((None, []))
            current = chapters[-1]
        current[1].append(line)
        if line.child_run_id:
            of_run[line.child_run_id] = current
    return chapters


def _run_heading(run: ToldRun, number: int) -> str:
    return f"<header><h3>Run {number} · <bdi>{_safe(run.agent)}</bdi></h3>{_standing(run)}</header>"


def _child_opening(id_: str, path: tuple[str, ...], run: ToldRun | None) -> str:
    return (
        f'<li class="child depth{min(len(path) - 1, 3)}"><header><h3><bdi>{_safe(" > ".join(path))}</bdi></h3>'
        f"<code>{_safe(id_)}</code>{_standing(run) if run else ''}</header><ol>"
    )


def _standing(run: ToldRun) -> str:
    took = [] if run.seconds is None else [span(run.seconds)]
    facts = " · ".join([_moment(run.began), *took, run.tally.tokens(), f"cost {run.tally.cost().amount}"])
    return f'{_badge(run.status)}<p class="note">{_safe(facts)}</p>'


def _entry(line: Line, anchor: bool, requests: dict[int, RequestNews]) -> str:
    if line.kind == "subtotal":  # The heading of its run says it.
        return ""
    flags = {"failed": line.failed, "erased": line.erased, "inherited": line.inherited}
    style = "data" if line.kind == "tool" and line.type != ToolStarted.type else _STYLES.get(line.kind, "minor")
    classes = " ".join([style, *(name for name, is_set in flags.items() if is_set)])
    if line.kind == "request" and line.seq in requests:
        body = _request(line, requests[line.seq])
    else:
        badge = _badge(line.verdict) + " " if line.verdict and line.verdict not in _ROUTINE else ""
        body = f'<div class="text">{badge}{_safe(line.text)}</div>{_images(line.media)}'
    place = f' id="{_anchor(line.seq, line.session_id)}"' * anchor
    took = "" if line.seconds is None else f"<i>{span(line.seconds)}</i>"
    return (
        f'<li class="{classes}"{place}>{_link(line.seq, line.session_id)}<time>{line.time.astimezone(UTC):%T}</time>'
        f"<b>{_safe(line.kind)}</b><div>{body}</div>{took}\n"
    )


def _request(line: Line, news: RequestNews) -> str:
    earlier = f"as in the request of event {_link(news.before or 0, line.session_id)}"
    parts, index = [f'<p class="note">{text.WITHHELD}</p>'] * news.withheld, 0
    for part in news.messages:
        if isinstance(part, tuple):
            count = part[1] - part[0]
            there = "" if part[0] == index else f", where it is {_range(part[0], count)}"
            parts.append(f'<p class="note">{_range(index, count).capitalize()}: {earlier}{there}.</p>')
            index += count
        else:
            parts.append(_message(index, part))
            index += 1
    if news.tools is None and news.tool_count:
        parts.append(f'<p class="note">{plural(news.tool_count, "tool")}: {earlier}.</p>')
    for tool in news.tools or ():
        if isinstance(tool, str):
            parts.append(f'<p class="note">Tool <bdi>{_safe(tool)}</bdi>: {earlier}.</p>')
        else:
            parts.append(_part(text.tool_heading(tool), text.tool_body(tool)))
    if (format_ := news.response_format) and news.same_format:
        parts.append(f'<p class="note">Response format: {earlier}.</p>')
    elif format_:
        parts.append(_part(text.format_heading(format_), text.json_text(format_.schema)))
    size = "not recorded" if news.withheld else f"{plural(news.length, 'message')}, {plural(news.tool_count, 'tool')}"
    return f'<details><summary>{_safe(line.text)}: {size}</summary><div class="sent">{"".join(parts)}</div></details>'


def _state(snapshot: SessionSnapshot, awaited: list[str]) -> Iterator[str]:
    yield f"<h2>The state after event {snapshot.seq}</h2>"
    yield f'<p>{_safe(text.run_state(snapshot, awaited))}</p><div class="sent">'
    yield from (_message(index, message) for index, message in enumerate(snapshot.messages))
    yield from (_part(f"draft {id_}", draft) for id_, draft in snapshot.drafts.items())
    yield from (_part(f"value {key}", text.json_text(value)) for key, value in snapshot.state.items())
    yield "</div>"


def _message(index: int, message: ChatMessage) -> str:
    blocks = [] if isinstance(message.content, str) else message.content
    media = [block for block in blocks if isinstance(block, MediaBlock)]
    return _part(f"[{index}] {text.message_heading(message)}", text.message_body(message)) + _images(media)


def _part(heading: str, body: str) -> str:
    return f'<h4>{_safe(heading)}</h4><div class="text">{_safe(body)}</div>'


def _images(media: Iterable[MediaBlock]) -> str:
    return "".join(
        f'<img alt="{_safe(block.name or "image")}" src="data:{block.media_type};base64,{b64encode(data).decode()}">'
        for block in media
        if (data := block.data) and block.media_type in _RASTER
    )


def _range(start: int, count: int) -> str:
    return f"message {start}" if count == 1 else f"messages {start} to {start + count - 1}"


def _badge(word: str) -> str:
    return f'<span class="badge {"good" if word in _GOOD else "bad" if word in _BAD else "mid"}">{_safe(word)}</span>'


def _link(seq: int, child: str | None) -> str:
    return f'<a href="#{_anchor(seq, child)}">{seq}</a>'


def _anchor(seq: int, child: str | None) -> str:
    return f"{_safe(child)}-e{seq}" if child else f"e{seq}"


def _moment(time: datetime) -> str:
    return f"{time.astimezone(UTC):%F %T}"


def _safe(stored: str) -> str:
    return escape(printable(stored))
