"""Time the console in Chromium, on 100,000 sessions and one of 3,000 turns.

python -m ops.bench_console
"""

import asyncio
import shutil
import tempfile
import time
from contextlib import contextmanager

from playwright.async_api import async_playwright

from annalis import Agent, ChatMessage, ModelCompletion, Runtime, TokenUsage
from tests.http.serving import SECRET, serving

SESSIONS, TURNS, LIVE_TURNS = 100_000, 3000, 1000


class Model:
    id = "openai:gpt-4o"

    async def complete(self, options):
        return ModelCompletion(text="A reply of some length. " * 8, usage=TokenUsage(input_tokens=90, output_tokens=50))


@contextmanager
def timed(label):
    began = time.perf_counter()
    yield
    print(f"{label:<40} {(time.perf_counter() - began) * 1000:6.0f} ms", flush=True)


async def measure(page, url, agent):
    async def showing(text):
        while not await page.evaluate("text => document.querySelector('main')?.textContent.includes(text)", text):
            await asyncio.sleep(0.01)

    with timed("open the console"):
        await page.goto(f"{url}/#token={SECRET}")
        await showing(f"s{SESSIONS - 1}")
    with timed("search for the oldest session"):
        await page.get_by_label("Search sessions").fill("long")
        await showing("long")
    with timed("open the long session"):
        await page.goto(f"{url}/#/session?id=long")
        await showing(f"Question {TURNS - 1}.")
    with timed("then verify it"):
        await showing("events verified")
    with timed("move the slider"):
        await page.get_by_role("slider").fill("100")
        await showing("Question 5.")
    await page.get_by_role("button", name="Latest").click()
    await page.wait_for_timeout(1000)
    with timed("show a new turn"):
        await agent.run("Something new.", session_id="long")
        await showing("Something new.")
    devtools = await page.context.new_cdp_session(page)
    for batch in range(3):
        for turn in range(LIVE_TURNS if batch else 0):
            await agent.run(f"Live {batch}.{turn}.", session_id="long")
            await asyncio.sleep(0.002)
        await page.wait_for_timeout(1500)
        await devtools.send("HeapProfiler.collectGarbage")
        heap, dom = await devtools.send("Runtime.getHeapUsage"), await devtools.send("Memory.getDOMCounters")
        print(f"after {batch * LIVE_TURNS} live turns: {heap['usedSize'] / 1e6:.1f} MB of heap, {dom['nodes']} nodes")
    for view, text in (("chat?id=long", f"Live 2.{LIVE_TURNS - 1}."), ("spend", "By model")):
        with timed(f"open {view}"):
            await page.goto(f"{url}/#/{view}")
            await showing(text)


async def main():
    with tempfile.TemporaryDirectory() as home:
        async with Runtime(f"sqlite:///{home}/events.db") as runtime, async_playwright() as playwright:
            agent = Agent(model=Model(), runtime=runtime)
            for turn in range(TURNS):
                await agent.run(f"Question {turn}.", session_id="long")
            for number in range(SESSIONS):
                await runtime.sessions.append(f"s{number}", [ChatMessage(role="user", content="Hello.")])
            await asyncio.gather(runtime.sessions.list(limit=1), runtime.runs.list(limit=1), runtime.costs.usage())
            browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
            async with serving(runtime, agent) as served, browser:
                await measure(await browser.new_page(), served.url, agent)


if __name__ == "__main__":
    asyncio.run(main())
