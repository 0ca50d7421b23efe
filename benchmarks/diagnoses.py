"""Whether `profile` names the flaw that was planted in each kernel of flawed_kernels/, and finds none in the seeds.

python benchmarks/diagnoses.py [--backend sim] [--seeds]
"""

import argparse
from pathlib import Path

import yaml

import cuco_ray
from cuco_ray import workloads

FLAWED = Path(__file__).with_name("flawed_kernels")
ROOT = Path(__file__).parents[1]
RANKS = 4


def flaws_of(workload: str, file: Path, backend: str) -> list[str]:
    where = ROOT / workload if "/" in workload else workload
    ranks = RANKS if RANKS in workloads.load(where).ranks else None
    profile = cuco_ray.profile(where, file, ranks=ranks, backend=backend)
    flaws = [one.flaw for one in profile.diagnoses]
    spanned = max((span.end_us for span in profile.timeline), default=0) / (profile.total_us or 1)
    name = f"{Path(workload).name}/{file.name}"
    print(f"{name}: {profile.total_us:.1f} µs {profile.timing}, timeline {spanned:.0%}: {flaws}", flush=True)
    return flaws


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--seeds", action="store_true", help="the built-in LSA seeds in place of the flawed kernels")
    options = parser.parse_args()
    if options.seeds:
        seeds = sorted(Path(workloads.__file__).parent.glob("*/seeds/*lsa.cu"))
        found = [flaws_of(path.parents[1].name, path, options.backend) for path in seeds]
        print(f"{sum(map(bool, found))} of {len(found)} seeds get a diagnosis.")
        return
    key = yaml.safe_load((FLAWED / "key.yaml").read_text())
    named = sum(
        flaws_of(row["workload"], FLAWED / file, options.backend)[:1] == [row["flaw"]] for file, row in key.items()
    )
    print(f"The first diagnosis names the flaw in {named} of {len(key)}.")


if __name__ == "__main__":
    main()
