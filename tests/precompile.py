"""Fills the compile cache for the tests that need a GPU, on a machine that need not have one.

python -m tests.precompile sm_90a
"""

import argparse
import os
from concurrent.futures import ThreadPoolExecutor

from cuco_ray.backends.cuda import compiler, loopback
from cuco_ray.config import Config
from cuco_ray.doctor import paths
from cuco_ray.model.source import with_knobs
from cuco_ray.model.verdict import Verdict
from tests.actors import test_on_gpu as two_nodes
from tests.backends.cuda import test_on_gpu as judging
from tests.gallery import test_gallery as gallery
from tests.include import test_attention as attention
from tests.include import test_exchanges as exchanges
from tests.include import test_gemm as gemm
from tests.search.fast_path import trials
from tests.workloads import test_builtin as builtin


def kernels():
    """Each job, with the sources that the tests judge in it."""
    for name in gallery.FOLDERS:
        suite = gallery.Suite(name, "cuda", 2)
        yield suite.job(), [path.read_text() for path in suite.kernels()]
    yield from ((group.job, group.sources.values()) for group in trials.gpu_groups())
    yield gemm.job(gemm.GROUPED, "cuda", "default"), [with_knobs(gemm.GROUPED.baseline, k) for k in gemm.TUNINGS]
    yield attention.job("cuda", 4, (1, 64, 3)), [with_knobs(attention.SPLIT, k) for k in attention.TUNINGS]
    yield gemm.job(gemm.FORMATS, "cuda", "default"), [with_knobs(gemm.FORMATS.baseline, k) for k in gemm.FORMAT_TUNINGS]
    yield attention.masked_job("cuda", "default"), [with_knobs(attention.MASKED.baseline, k) for k in attention.TUNINGS]
    yield exchanges.job("cuda", "default"), [with_knobs(exchanges.EXCHANGES.baseline, k) for k in exchanges.TUNINGS]
    for name in builtin.NAMES:
        job = builtin.job_for(name, "cuda")
        yield job, builtin.gpu_sources(job).values()
    yield trials.job_for(judging.WORKLOAD, "cuda"), [judging.OWN_STREAM.read_text()]
    yield gemm.job(two_nodes.workload(), "cuda", "default"), two_nodes.workload().seeds.values()
    job = paths.probe_job(Config(), "cuda", 2)
    yield job, [probe.source(job) for probe in (paths.LSA, paths.GIN, paths.HYBRID, paths.CUBLAS, paths.TILE_LOOP)]


def compile_ahead(arch, kernels):
    """Returns how many it built or found."""
    compiler.build_runner(arch)
    loopback.environment(arch)
    work = [(job, arch, source) for job, sources in kernels for source in (job.workload.baseline, *sources)]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        builds = pool.map(lambda arguments: compiler.compile_kernel(*arguments), work)
        # Some of the gallery are refused for what they call, but every one must compile.
        failures = [built.message for built in builds if isinstance(built, Verdict) and built.stage == "build"]
    assert not failures, "\n\n".join(failures)
    return len(work)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("arch")
    print(f"{compile_ahead(parser.parse_args().arch, kernels())} kernels are in the cache.")


if __name__ == "__main__":
    main()
