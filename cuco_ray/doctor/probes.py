"""Checks that try the real thing: small kernels through the judge, and a request to the model's server."""

import asyncio
import tempfile
from collections.abc import Iterator
from pathlib import Path

import cuco_ray
from cuco_ray import wording, workloads
from cuco_ray.config import Config
from cuco_ray.doctor.check import Check
from cuco_ray.errors import CucoError
from cuco_ray.frontends.cuda import STARTER
from cuco_ray.llm import open_source
from cuco_ray.model.settings.llm import LlmSettings
from cuco_ray.model.verdict import Verdict

_PROBE = Path(__file__).with_name("probe.cu")
_CURES = {
    "LSA": "LSA needs GPUs of one node that reach each other by NVLink or PCIe: see `nvidia-smi topo -p2p r`.",
    "GIN": "GIN needs RDMA NICs with GPUDirect. Set NCCL_IB_HCA in cluster.nccl_env; NCCL_DEBUG=INFO says more.",
}


def _judge(source: str, backend: str, config: Config, address: str | None = None) -> Verdict:
    """Judge `source` as a kernel of the starter workload, on as many ranks as the config's group has GPUs."""
    ranks = max(2, config.cluster.nodes_per_group * (config.cluster.gpus_per_node or 1))
    workload = workloads.load(STARTER).model_copy(update={"ranks": (ranks,)})
    brief = config.judge.model_copy(update={"long_run_steps": 16, "final_samples": 16})  # this tests the machine
    config = config.model_copy(
        update={"judge": brief, "sandbox": config.sandbox.model_copy(update={"required": False})}
    )
    with tempfile.TemporaryDirectory() as folder:
        kernel = Path(folder) / "probe.cu"
        kernel.write_text(source)
        return cuco_ray.evaluate(workload, kernel, backend=backend, config=config, address=address)


def simulator(config: Config) -> Check:
    cure = "It needs g++ 11 or later, on Linux."
    try:
        verdict = _judge(workloads.read_source(_PROBE), "sim", Config(sandbox=config.sandbox))
    except CucoError as error:
        return Check(name="simulator", status="failed", detail=str(error), cure=cure)
    if not verdict.ok:
        return Check(name="simulator", status="failed", detail=verdict.message, cure=cure)
    return Check(name="simulator", status="ok", detail="built and checked a kernel")


def device_api(config: Config, address: str | None, backend: str = "cuda") -> Iterator[Check]:
    """Host NCCL, LSA and GIN, each on a real evaluator group."""
    probe = workloads.read_source(_PROBE)
    sources = {
        "host NCCL": workloads.read_source(STARTER / "baseline.cu"),
        "LSA": probe,
        "GIN": probe.replace("CUCO_DIRECTIVE(lsa", "CUCO_DIRECTIVE(gin"),
    }
    for name, source in sources.items():
        try:
            verdict = _judge(source, backend, config, address)
        except CucoError as error:
            yield Check(name=name, status="failed", detail=str(error))
            return
        if verdict.ok:
            time = f", {wording.step_time(verdict.candidate_us)}" if verdict.candidate_us else ", not timed"
            yield Check(name=name, status="ok", detail=f"a right all-gather{time}, on {verdict.topology}")
        else:
            status = "absent" if verdict.stage == "contract" else "failed"  # the hardware does not offer it
            yield Check(name=name, status=status, detail=verdict.message, cure=_CURES.get(name, ""))


def language_model(settings: LlmSettings) -> Check:
    async def check() -> str:
        source = open_source(settings)
        assert source
        try:
            return await source.check()
        finally:
            await source.close()

    if not settings.url:
        cure = "Runs then tune directives and knobs only. To check a server, add --llm http://HOST:PORT/v1."
        return Check(name="LLM", status="absent", detail="none is named", cure=cure)
    try:
        return Check(name="LLM", status="ok", detail=asyncio.run(check()))
    except CucoError as error:
        return Check(name="LLM", status="failed", detail=str(error))
