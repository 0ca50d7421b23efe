"""A kernel from outside the search, such as a coding agent's, as a candidate of a run."""

from cuco_ray.backends.cascade import Cascade
from cuco_ray.config import Config
from cuco_ray.errors import SetupError
from cuco_ray.model.result import Result, Trial
from cuco_ray.model.verdict import Depth, Verdict
from cuco_ray.run import finals
from cuco_ray.run.conclusion import conclude, publish
from cuco_ray.run.ledger import Ledger
from cuco_ray.run.starting import add_baseline, starting_point
from cuco_ray.search.slow_path import fingerprint
from cuco_ray.store.folder import RunFolder


async def submit(folder: RunFolder, cascade: Cascade, config: Config, source: str, idea: str) -> tuple[Trial, Result]:
    """The same code gets one verdict, and a winner is measured afresh, so many tries cannot buy a lucky time."""

    def judge(code: str, depth: Depth) -> Verdict:
        if (verdict := cascade.judge(code, depth)).retry:
            raise SetupError(f"The kernel could not be judged, through no fault of its own: {verdict.message}")
        return verdict

    async def measure(trial: Trial) -> Verdict:
        if not (final := finals.standing(journal, trial)):
            final = judge(trial.candidate.source, "final")
            if final.status != "error":
                journal.add_final(trial.candidate.id, final)
        return final

    journal, code = folder.journal, fingerprint(source)
    ledger = Ledger(journal, config)
    add_baseline(ledger, cascade.job, cascade.hardware)
    if (number := journal.find(code)) is None:
        candidate = starting_point(number := journal.next_id(), source, "llm", "submitted")
        ledger.add(candidate.model_copy(update={"parent": 0, "idea": idea}), judge(source, "full"), code)

    choice = await finals.choose(journal, measure, config.judge.finalists)
    result = conclude(journal, choice, "submitted", config, ledger.elapsed, folder.out)
    where = cascade.hardware.model_dump(include={"timing", "topology"})
    journal.set_progress(ledger.progress(backend=cascade.job.backend, **where))
    publish(folder, result, ledger.say)
    trial = journal.trial(number)
    assert trial is not None
    return trial, result
