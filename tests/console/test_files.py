import zipfile
from pathlib import Path

import httpx
from hatchling.builders.wheel import WheelBuilder

from tests.http.serving import serving

ROOT = Path(__file__).parents[2]
FILES = {path.name for path in (ROOT / "services/console/static").iterdir()}


def test_the_wheel_has_every_file_of_the_console(tmp_path):
    [wheel] = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        assert {f"annalis/services/console/static/{name}" for name in FILES | {"index.html"}} <= {*archive.namelist()}


async def test_the_files_need_no_token_and_come_with_a_strict_policy(runtime):
    async with serving(runtime) as served, httpx.AsyncClient(base_url=served.url, trust_env=False) as http:
        for path in ("/", *(f"/console/{name}" for name in FILES)):
            response = (await http.get(path)).raise_for_status()
            policy = response.headers["content-security-policy"]
            assert {"default-src 'none'", "frame-ancestors 'none'", "require-trusted-types-for 'script'"} <= {
                *policy.split("; ")
            }
            assert "unsafe" not in policy
            assert (await http.get(path, headers={"If-None-Match": response.headers["etag"]})).status_code == 304
        for path in ("/console/router.py", "/console/..%2Frouter.py"):
            assert (await http.get(path)).status_code == 404
