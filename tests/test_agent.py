"""`cuco-ray mcp`, through the official client and the simulator."""

import asyncio
import json
import os
import re
import sys
from pathlib import Path

import pytest

import cuco_ray
from cuco_ray.errors import InputError

mcp = pytest.importorskip("mcp")

ROOT = Path(__file__).parents[1]
WORKLOAD = ROOT / "examples/scale_allgather"
BRIEF = ROOT / "tests/cli/brief.yaml"


def test_a_client_takes_a_workload_from_its_baseline_to_an_accepted_kernel(tmp_path):
    out, kernel = tmp_path / "run", ROOT / "tests/gallery/accept/lsa_push.cu"
    words = ["-m", "cuco_ray", "mcp", WORKLOAD, "--backend", "sim", "--config", BRIEF, "--out", out]
    server = mcp.StdioServerParameters(command=sys.executable, args=list(map(str, words)), env=os.environ, cwd=ROOT)

    async def work():
        async with mcp.Client(server) as client:

            async def call(tool, *, fails=False, **arguments):
                answer = await client.call_tool(tool, arguments)
                assert answer.is_error == fails, answer
                return answer.content[0].text

            task = await call("describe")
            assert "ncclAllGather" in task and "CUCO_KERNEL" in task and "cannot compile" not in task
            assert "Channel" in await call("part", name="channel")
            assert "Did you mean 'channel'" in await call("part", name="chanel", fails=True)
            assert ".cu file" in await call("check", file=str(WORKLOAD / "reference.py"), fails=True)

            wrong = json.loads(await call("time", source=kernel.read_text().replace("+ 1", "+ 2")))
            assert (wrong["status"], wrong["cause"]) == ("rejected", "wrong values")
            assert not re.search(r"not -?\d", wrong["message"])
            assert not out.exists()

            profile = json.loads(await call("profile", file=str(kernel)))
            assert profile["bound_us"] < profile["total_us"] < profile["baseline"]["total_us"]

            first = json.loads(await call("submit", file=str(kernel), idea="store to the peers"))
            assert json.loads(await call("submit", source=kernel.read_text() + "// once more\n")) == first
            return first

    submitted = asyncio.run(work())
    assert (submitted["status"], submitted["depth"], submitted["best"]["id"]) == ("ok", "final", 1)
    assert submitted["best"]["ci"][0] > 1
    assert (out / "best.cu").read_text() == kernel.read_text()
    assert json.loads((out / "summary.json").read_text())["best"]["speedup"] == submitted["speedup"]
    assert (cuco_ray.status(out).phase, cuco_ray.status(out).candidates) == ("done", 2)
    with pytest.raises(InputError, match="has another ranks"):
        cuco_ray.serve_mcp(WORKLOAD, out=out, backend="sim", config=BRIEF, ranks=4)
