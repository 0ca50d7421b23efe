"""Whether `profile` names the flaw that was planted in each kernel of flawed_kernels/, and finds none in the seeds.

python benchmarks/diagnoses.py [--backend sim] [--seeds]

A model planted the flaws, without sight of the diagnoses' code.
"""

import argparse
from pathlib import Path

import cuco_ray
from cuco_ray import workloads

HERE = Path(__file__).parent
EXAMPLES = HERE.parent / "examples"
# By kernel: its workload, its ranks, and the diagnosis that names its flaw.
FLAWED = {
    "sent_twice": (EXAMPLES / "scale_allgather", 4, "data sent twice"),
    "read_in_place": ("allgather_gemm", 4, "data sent twice"),
    "no_overlap": ("gemm_allgather", 4, "no overlap"),
    "two_blocks": ("allreduce_rmsnorm", 4, "too few blocks"),
    "barriers_in_loop": (EXAMPLES / "collectives/reduce_scatter", 4, "needless barrier"),
    "late_rank": ("gemm_reduce_scatter", 4, "late rank"),
    "tiny_chunks": (EXAMPLES / "collectives/all_gather", 4, "tiny chunks"),
    "ranks_in_turn": (EXAMPLES / "collectives/all_reduce", 4, "ranks take turns"),
    "sleepy_polls": (EXAMPLES / "collectives/all_to_all", 4, "sleep"),
    "fence_each_store": ("gemm_allgather", 2, "many fences"),
}


def flaws_of(workload: str | Path, file: Path, ranks: int, backend: str) -> list[str]:
    profile = cuco_ray.profile(workload, file, ranks=ranks, backend=backend)
    flaws = [one.flaw for one in profile.diagnoses]
    spanned = max((span.end_us for span in profile.timeline), default=0) / (profile.total_us or 1)
    name = f"{Path(workload).name}/{file.name} on {ranks} ranks"
    print(f"{name}: {profile.total_us:.1f} µs {profile.timing}, timeline {spanned:.0%}: {flaws}", flush=True)
    return flaws


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--seeds", action="store_true", help="the built-in LSA seeds in place of the flawed kernels")
    options = parser.parse_args()
    if options.seeds:
        seeds = sorted(Path(workloads.__file__).parent.glob("*/seeds/*lsa.cu"))
        found = [flaws_of(path.parents[1].name, path, 2, options.backend) for path in seeds]
        print(f"{sum(map(bool, found))} of {len(found)} seeds get a diagnosis.")
        return
    named = sum(
        flaws_of(workload, HERE / f"flawed_kernels/{name}.cu", ranks, options.backend)[:1] == [flaw]
        for name, (workload, ranks, flaw) in FLAWED.items()
    )
    print(f"The first diagnosis names the flaw in {named} of {len(FLAWED)}.")


if __name__ == "__main__":
    main()
