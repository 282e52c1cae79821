"""Processor time of a tool step, with telemetry off and on. Each figure is the least of several processes."""

import asyncio
import os
import subprocess
import sys
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

STEPS, RUNS, REPEATS = 20, 50, 5


class Sink(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


async def measure() -> float:
    from annalis import Agent, ModelCompletion, Runtime, TokenUsage, ToolCallRequest, tool

    @tool
    async def look() -> str:
        return "ok"

    class Model:
        id = "test:model"

        async def complete(self, options):
            calls = [ToolCallRequest(id="call", name="look", args={})] * (len(options.messages) < 2 * STEPS - 1)
            return ModelCompletion(text="ok", tool_calls=calls, usage=TokenUsage(input_tokens=10, output_tokens=5))

    with tempfile.TemporaryDirectory() as folder:
        async with Runtime(f"sqlite:///{folder}/events.db") as runtime:
            agent = Agent(model=Model(), tools=[look], runtime=runtime, max_steps=STEPS)
            await agent.run("hi")
            start = time.process_time()
            for number in range(RUNS):
                await agent.run("hi", session_id=f"s{number}")
            return (time.process_time() - start) / RUNS / STEPS * 1000


def main() -> None:
    sink = HTTPServer(("127.0.0.1", 0), Sink)
    threading.Thread(target=sink.serve_forever, daemon=True).start()
    off = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    on = off | {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{sink.server_port}", "NO_PROXY": "127.0.0.1"}
    full = on | {"OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "true"}
    for name, env in (("off", off), ("on", on), ("on, with content", full)):
        command = [sys.executable, __file__, "once"]
        print(f"{name}: {min(float(subprocess.check_output(command, env=env)) for _ in range(REPEATS)):.2f} ms a step")


if __name__ == "__main__":
    print(asyncio.run(measure())) if sys.argv[1:] else main()
