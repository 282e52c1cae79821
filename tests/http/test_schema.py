"""The OpenAPI document, and requests that are generated from it.

For a longer run: ANNALIS_TEST_EXAMPLES=200 pytest tests/http/test_schema.py --timeout 0
"""

import asyncio
import os
import sys

import jsonschema
import pytest

from annalis.services.api import Limits
from tests.http.serving import SECRET, answer, serving, streamed
from tests.http.test_access import agent_of, ids_of_ann

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


async def test_fields_are_described(runtime, store_path):
    async with serving(runtime) as served:
        document = (await served.http.get(f"{served.url}/openapi.json")).json()
    schemas = document["components"]["schemas"]
    for name, field, text in (
        ("NewRun", "session_id", "a new one"),
        ("RunState", "detail", "Why it is suspended"),
        ("Page_SessionInfo_", "next", "next page"),
        ("Snapshot", "position", "watermark"),
        ("ErasureReport", "forks", "inherited"),
    ):
        assert text in schemas[name]["properties"][field]["description"]
    refusal = document["paths"]["/v1/runs"]["post"]["responses"]["4XX"]["content"]["application/problem+json"]
    assert "ErrorCode" in refusal["schema"]["properties"]["code"]["description"]


async def test_events_and_the_status_have_schemas(runtime, store_path):
    await ids_of_ann(runtime)
    async with serving(runtime, agent_of(runtime)) as served:
        document, status = served.service.app.openapi(), await answer(served.http.get("/status"))
        found = await streamed(served.http)
    routes = document["paths"]
    assert "#/components/schemas/Event" in str(routes["/v1/events"]["get"]["responses"]["200"])
    assert "#/components/schemas/Status" in str(routes["/v1/status"]["get"]["responses"]["200"])
    examples = [("Status", status), ("Event", found[0]), *((event["type"], event["data"]) for event in found)]
    for name, value in examples:
        jsonschema.Draft202012Validator(document | {"$ref": f"#/components/schemas/{name}"}).validate(value)


@pytest.mark.parametrize("real_ids", [True, False])
async def test_generated_requests_cause_no_server_error_and_keep_to_the_schema(runtime, store_path, tmp_path, real_ids):
    ids = await ids_of_ann(runtime) | {"agent": "plain", "name": "runs"}
    fixed = {"query.follow": "false", "query.wait": "0"}
    agent, examples = agent_of(runtime), os.getenv("ANNALIS_TEST_EXAMPLES")
    if real_ids:
        fixed |= {f"path.{name}": value for name, value in ids.items()} | {
            "body.agent": "plain",
            "query.tenant": "acme",
        }
    lines = ["[parameters]", *(f'"{name}" = "{value}"' for name, value in fixed.items())]
    (tmp_path / "schemathesis.toml").write_text("\n".join(lines))
    async with serving(runtime, agent, limits=Limits(requests_per_second=1e6)) as served:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-c", "from schemathesis.cli import schemathesis; schemathesis()"),
            *("run", f"{served.url}/openapi.json", "--header", f"Authorization: Bearer {SECRET}", "--checks", CHECKS),
            *("--seed", "1", "--generation-database", "none", "--suppress-health-check", "all", "--no-shrink"),
            *("--max-examples", examples or "4", "--phases", "coverage,fuzzing" if examples else "fuzzing"),
            *("--request-timeout", "10", "--continue-on-failure"),
            *(("--exclude-method", "DELETE") if real_ids else ()),
            cwd=tmp_path,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )
        output = (await process.communicate())[0].decode()
    print(output)
    assert process.returncode == 0
