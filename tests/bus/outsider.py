"""A consumer that knows the manual and imports nothing from Annalis."""

import asyncio
import json
from base64 import urlsafe_b64encode
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from hashlib import sha256

import nats
from nats.aio.msg import Msg
from nats.js import JetStreamContext


def digest(*lines: str) -> str:
    return urlsafe_b64encode(sha256("\n".join(lines).encode()).digest()).decode().rstrip("=")


def verify(body: bytes, heads: dict[str, str]) -> None:
    event, (_, facts, content, _) = json.loads(body), body.decode().split("\n")
    content_digest = digest(event["salt"] + content) if "salt" in event else event.get("digest", "")
    stream, kind = event["stream"], event["type"].removeprefix("annalis.")
    assert event["hash"] == digest(heads.get(stream, ""), stream, event["seq"], kind, "{" + facts, content_digest)
    heads[stream] = event["hash"]


def verify_around_holes(bodies: list[bytes]) -> None:
    heads, seqs, unexplained = {}, {}, set()
    for body in bodies:
        event = json.loads(body)
        stream, seq = event["stream"], int(event["seq"])
        if seq > seqs.get(stream, 0) + 1:
            heads[stream] = event["hash"]
            unexplained.add(stream)
        else:
            verify(body, heads)
        seqs[stream] = seq
        if event["type"] == "annalis.session.erased":
            unexplained.discard(stream)
    assert not unexplained


@dataclass
class Outsider:
    url: str
    stream: str = "ANNALIS"
    prefix: str = "annalis"

    @asynccontextmanager
    async def jetstream(self) -> AsyncIterator[JetStreamContext]:
        async with await nats.connect(self.url) as client:
            yield client.jetstream()

    async def create_stream(self, **config: object) -> None:
        async with self.jetstream() as jetstream:
            await jetstream.add_stream(name=self.stream, subjects=[f"{self.prefix}.>"], **config)

    async def messages(self, subjects: str = ">") -> list[Msg]:
        """All that the stream holds now."""
        async with self.jetstream() as jetstream:
            consumer = await jetstream.pull_subscribe(f"{self.prefix}.{subjects}", stream=self.stream)
            count, messages = (await consumer.consumer_info()).num_pending, []
            while len(messages) < count:
                messages += await consumer.fetch(min(count - len(messages), 500))
                for message in messages[-500:]:
                    if not message.is_acked:
                        await message.ack()
            return messages

    async def events(self, subjects: str = ">") -> list[dict]:
        """The same, parsed, with every chain checked."""
        messages = await self.messages(subjects)
        verify_around_holes([message.data for message in messages])
        return [json.loads(message.data) for message in messages]

    async def positions(self, subjects: str = ">") -> list[int]:
        return [int(event["position"]) for event in await self.events(subjects)]

    async def wait_until_holding(self, count: int) -> None:
        async with self.jetstream() as jetstream:
            while [
                info.state.messages for info in await jetstream.streams_info() if info.config.name == self.stream
            ] != [count]:
                await asyncio.sleep(0.02)
