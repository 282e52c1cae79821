"""Two long-running tools: one takes its time, and one leaves its result to another process. It needs no API key."""

import asyncio
import json
import sys
import tempfile

from pydantic import BaseModel

from annalis import Agent, CompleteOptions, JobContext, ModelCompletion, Runtime, ToolCallRequest, define_async_tool


class Film(BaseModel):
    title: str


async def render(args: Film, ctx: JobContext) -> str:
    await asyncio.sleep(0.2)
    return f"{args.title}.mp4"


class Producer:
    """In the place of a model: it calls the tool that the user names, waits for that job, and repeats the answer."""

    id = "example:producer"

    async def complete(self, options: CompleteOptions) -> ModelCompletion:
        last = options.messages[-1]
        if last.role == "user":
            return ModelCompletion(tool_calls=[ToolCallRequest(id="1", name=last.text, args={"title": "tides"})])
        if (job := json.loads(last.text))["status"] == "pending":
            args = {"handle": job["handle"], "wait_seconds": 30}
            return ModelCompletion(tool_calls=[ToolCallRequest(id="2", name="check_job", args=args)])
        return ModelCompletion(text=f"{job['status']}: {job.get('result') or job['error']}")


async def main(store: str) -> None:
    async def review(args: Film, ctx: JobContext) -> object:
        command = ["-m", "annalis.services.cli", "jobs", "complete", ctx.handle, "Fit for all ages", "--store", store]
        reviewers.append(await asyncio.create_subprocess_exec(sys.executable, *command, stdout=sys.stderr))
        return ctx.defer()

    reviewers: list[asyncio.subprocess.Process] = []
    tools = [
        define_async_tool(name="render", description="Render a film.", schema=Film, execute=render),
        define_async_tool(name="review", description="Have a film rated.", schema=Film, execute=review, timeout=60),
    ]
    async with Runtime(store) as runtime:
        agent = Agent(model=Producer(), tools=tools, runtime=runtime)
        for request in ("render", "review"):
            print((await agent.run(request)).text)
    for reviewer in reviewers:
        await reviewer.wait()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(f"sqlite:///{folder}/events.db"))
