"""The paper's ablations and our controls, at one budget over several seeds, with any source of replies.

    python benchmarks/ablations.py gemm_allgather --llm http://localhost:8000/v1 --candidates 100 --seeds 5

Shipped seeds are off in every arm. Each figure is a winner's fresh measurement. Runs that are already in --out are
resumed, so with `--llm dir:PATH` repeat the command after each round of replies until no run waits.
"""

import argparse
import statistics
from pathlib import Path

import cuco_ray
from cuco_ray import config as configs
from cuco_ray.actors.connection import connect
from cuco_ray.model.result import Result
from cuco_ray.store import folder

ARMS = {
    "full": {},
    "no-fast-path": {"fast_path": False},
    "no-fusion": {"fusion": False},
    "exploit-only": {"schedule": {"explore_fraction": 0}},
    "one-island": {"islands": 1},
    "best-of-n": {"strategy": "best-of-n"},
    "knobs-only": {},
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload")
    parser.add_argument("--llm", help="without it every arm tunes knobs, and best-of-n draws them at random")
    parser.add_argument("--model")
    parser.add_argument("--candidates", type=int, default=60)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--out", type=Path, default=Path("runs/ablations"))
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--shape")
    parser.add_argument("--ranks", type=int)
    parser.add_argument("--config")
    parser.add_argument("--address")
    return parser.parse_args()


def run(arm: str, seed: int, arguments: argparse.Namespace) -> Result:
    out = arguments.out / f"{arm}-{seed}"
    if out.exists():
        with folder.read(out) as earlier:
            result = earlier.result()
        if result and (result.ended == "exhausted" or result.candidates >= arguments.candidates):
            return result
        return cuco_ray.resume(out, candidates=arguments.candidates, address=arguments.address)

    llm = {"url": arguments.llm, "model": arguments.model}
    if arm == "knobs-only":
        llm = {"url": (), "model": ()}
    elif (arguments.llm or "").startswith("dir:"):  # or runs with the same prompt would share its reply
        llm["url"] = f"{arguments.llm}/{out.name}"
    search = {"candidates": arguments.candidates, "seed": seed, "shipped_seeds": False, **ARMS[arm]}
    config = configs.load(arguments.config, {"search": search, "llm": llm})
    flags = {name: getattr(arguments, name) for name in ("backend", "shape", "ranks", "address")}
    return cuco_ray.optimize(arguments.workload, out=out, config=config, **flags)


def row(arm: str, results: list[Result]) -> str:
    speedups = [result.best.speedup for result in results]
    judged = sum(result.candidates for result in results)
    cells = (
        arm,
        f"{statistics.median(speedups):.3f}",
        f"{min(speedups):.3f} to {max(speedups):.3f}",
        f"{judged / len(results):.0f}",
        f"{sum(result.accepted for result in results) / judged:.0%}",
        f"{statistics.mean(result.usage.prompt_tokens + result.usage.reply_tokens for result in results):,.0f}",
    )
    return f"| {' | '.join(cells)} |"


def main() -> None:
    arguments = parse_arguments()
    results: dict[str, list[Result]] = {arm: [] for arm in arguments.arms}
    with connect(arguments.address):
        for seed in range(arguments.seeds):  # arms take turns, so that a drift of the machine hits them alike
            for arm in results:
                results[arm].append(run(arm, seed, arguments))

    every = [result for arm in results.values() for result in arm]
    source = " ".join(filter(None, (arguments.llm, arguments.model))) or "none"
    print(f"{every[0].workload}, {every[0].topology}, {every[0].timing}. Replies: {source}.")
    print(f"Seeds: {arguments.seeds}. Each run had at most {arguments.candidates} candidates.\n")
    print("| arm | median speed-up | range | candidates | accepted | tokens |\n|---|---|---|---|---|---|")
    print("\n".join(row(arm, arm_results) for arm, arm_results in results.items()))
    if waiting := sum(result.ended == "mailbox" for result in every):
        print(f"\nNot final: {waiting} runs wait for replies. Answer their prompts and repeat the command.")


if __name__ == "__main__":
    main()
