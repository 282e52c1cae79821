"""All that a report shows, gathered before any of it is rendered."""

from dataclasses import dataclass

from annalis import AgentError, ErrorCode
from annalis.bus.snapshot import SessionSnapshot
from annalis.services.report.requests import RequestNews, each_request
from annalis.services.report.story import Story
from annalis.services.transcript import Line


@dataclass(frozen=True)
class Audit:
    story: Story
    lines: list[Line]
    requests: dict[int, RequestNews]
    problems: list[str]
    """What is wrong with the record. Without any, the chain of the told events verifies."""
    snapshot: SessionSnapshot | None
    child_requests: dict[str, dict[int, RequestNews]]


async def audit(story: Story, snapshot: SessionSnapshot | None = None) -> Audit:
    """A damaged session is told as far as it can be read."""
    runtime, stream = story.runtime, story.stream
    lines, requests, problems = list[Line](), dict[str, dict[int, RequestNews]](), list[str]()
    try:
        async for line in story.lines():
            lines.append(line)
    except AgentError as error:
        if error.code != ErrorCode.STORE_CORRUPT or not story.last:
            raise
        problems.append(f"The story stops early. {error.message}")
    for each in (story, *story.below()):
        store, found = (await runtime._parts()).store, list[RequestNews]()
        try:
            await each_request(store, each.stream.key, each.last.seq if each.last else 0, found.append)
        except AgentError as error:
            if error.code != ErrorCode.STORE_CORRUPT:
                raise
            problems.append(f"Not every request can be shown. {error.message}")
        requests[each.stream.id] = {news.seq: news for news in found}
    verified = await runtime.verify(stream.id, tenant_id=stream.tenant)  # Last, so that it covers all that is told.
    if not verified:
        problems.insert(0, str(verified))
    return Audit(story, lines, requests.pop(stream.id), problems, snapshot, requests)
