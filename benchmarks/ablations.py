"""The paper's ablations and our controls, at one budget over several seeds, with any source of replies.

    python benchmarks/ablations.py gemm_allgather --llm http://localhost:8000/v1 --replies 24 --candidates 300

Shipped seeds are off in every arm. Each figure is a winner's fresh measurement. Runs that are already in --out are
resumed, so with `--llm dir:PATH` repeat the command after each round of replies until no run waits.
"""

import argparse
import itertools
import shutil
import statistics
from pathlib import Path
from typing import Any

import cuco_ray
from cuco_ray import config as configs
from cuco_ray.actors.connection import connect
from cuco_ray.api import OnProgress
from cuco_ray.config import Config
from cuco_ray.model.result import Result
from cuco_ray.store import folder

WHOLE = {"schedule": {"explore_fraction": 0.4}, "shipped_seeds": False}  # the paper's search, which each arm varies
ARMS = {
    "full": {},
    "no-fast-path": {"fast_path": False},
    "no-fusion": {"fusion": False},
    "no-diagnoses": {"diagnoses": False},
    "exploit-only": {"schedule": {"explore_fraction": 0}},
    "one-island": {"islands": 1},
    "best-of-n": {"strategy": "best-of-n"},
    "knobs-only": {},
}


def parse_arguments(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload")
    parser.add_argument("--llm", help="without it every arm tunes knobs, and best-of-n draws them at random")
    parser.add_argument("--model")
    parser.add_argument("--replies", type=int, help="each arm's budget of model-written kernels")
    parser.add_argument("--candidates", type=int, default=100, help="its budget of all kernels, knob trials included")
    parser.add_argument("--start", type=int, default=1, help="candidates with no model, which the arms start from")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--out", type=Path, default=Path("runs/ablations"))
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--shape")
    parser.add_argument("--ranks", type=int)
    parser.add_argument("--config")
    parser.add_argument("--address")
    arguments = parser.parse_args(words)
    if arguments.start >= arguments.candidates:
        parser.error("--candidates counts those of --start, so it must be larger")
    return arguments


def flags_of(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in ("backend", "shape", "ranks", "address")}


def starting_points(arguments: argparse.Namespace) -> Path:
    """A run that has judged them, and with `--start` tuned them. Arms go on from copies of it."""
    out = arguments.out / "start"
    if not out.exists():
        only = {"search": WHOLE | {"candidates": arguments.start}, "llm": {"url": (), "model": ()}}
        config = configs.load(arguments.config, only, workload=arguments.workload)
        cuco_ray.optimize(arguments.workload, out=out, config=config, **flags_of(arguments))
    with folder.read(out) as earlier:
        started, candidates = earlier.fact("started"), earlier.stored_config()["search"]["candidates"]
    if candidates != arguments.start:
        raise SystemExit(f"{out} was made with --start {candidates}. Give that, or another --out.")
    if not started:
        cuco_ray.resume(out, address=arguments.address)
    return out


def config_of(arm: str, seed: int, arguments: argparse.Namespace) -> Config:
    llm = {"url": arguments.llm, "model": arguments.model}
    if arm == "knobs-only":
        llm = {"url": (), "model": ()}
    elif (arguments.llm or "").startswith("dir:"):  # or runs with the same prompt would share its reply
        llm["url"] = f"{arguments.llm}/{arm}-{seed}"
    search = WHOLE | {"candidates": arguments.candidates, "replies": arguments.replies, "seed": seed}
    return configs.load(arguments.config, {"search": search | ARMS[arm], "llm": llm}, workload=arguments.workload)


def standing(out: Path, config: Config) -> Result | None:
    """A run's result, if a resume would add nothing to it."""
    with folder.read(out) as earlier:
        result, search = earlier.result(), config.search
        if not result or result.ended in ("interrupted", "failed"):
            return None
        if result.ended == "mailbox":
            answered = {int(path.name.partition("-")[0]) for path in Path(config.llm.target).glob("[0-9]*.reply.md")}
            return None if any(plan.id in answered for plan in earlier.plans(pending=True)) else result
        spent = result.candidates >= search.candidates or (search.replies and written(out) >= search.replies)
        return result if spent or result.ended == "exhausted" else None


def written(out: str | Path) -> int:
    with folder.read(out) as earlier:
        return sum(trial.candidate.origin == "llm" for trial in earlier.trials())


def run(arm: str, seed: int, arguments: argparse.Namespace, on_progress: OnProgress = None) -> Result:
    out, config = arguments.out / f"{arm}-{seed}", config_of(arm, seed, arguments)
    if out.exists():
        if result := standing(out, config):
            return result.model_copy(update={"out": str(out)})  # the folder may have moved
    elif config.search.fast_path and config.search.fusion:
        shutil.copytree(starting_points(arguments), out)
    else:
        flags = flags_of(arguments)
        return cuco_ray.optimize(arguments.workload, out=out, config=config, on_progress=on_progress, **flags)
    return cuco_ray.resume(out, config=config, address=arguments.address, on_progress=on_progress)


def by_round(out: str | Path) -> list[float]:
    """The best that the search had timed after each `llm.batch` of the model's candidates."""
    with folder.read(out) as earlier:
        trials = sorted(earlier.trials(), key=lambda trial: trial.candidate.id)
        batch = earlier.stored_config()["llm"]["batch"]
    best = itertools.accumulate((trial.verdict.score or 0 for trial in trials), max)
    replies = [score for trial, score in zip(trials, best, strict=True) if trial.candidate.origin == "llm"]
    return replies[batch - 1 :: batch]


def row(arm: str, results: list[Result]) -> str:
    speedups = [result.best.speedup for result in results]
    judged = sum(result.candidates for result in results)
    rounds = zip(*(by_round(result.out) for result in results), strict=False)
    cells = (
        arm,
        f"{statistics.median(speedups):.3f}",
        f"{min(speedups):.3f} to {max(speedups):.3f}",
        f"{judged / len(results):.0f}",
        f"{statistics.mean(written(result.out) for result in results):.0f}",
        f"{sum(result.accepted for result in results) / judged:.0%}",
        f"{statistics.mean(result.usage.prompt_tokens + result.usage.reply_tokens for result in results):,.0f}",
        ", ".join(f"{statistics.median(scores):.2f}" for scores in rounds),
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
    print(f"Runs of each arm: {arguments.seeds}.\n")
    print("| arm | median speed-up | range | candidates | replies | accepted | tokens | by round |\n|" + "---|" * 8)
    print("\n".join(row(arm, arm_results) for arm, arm_results in results.items()))
    if waiting := sum(result.ended == "mailbox" for result in every):
        print(f"\nNot final: {waiting} runs wait for replies. Answer their prompts and repeat the command.")


if __name__ == "__main__":
    main()
