"""The files that a run derives from its journal."""

import io
import itertools
import json
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from cuco_ray.model.result import Result, Trial
from cuco_ray.store.reader import Reader

_ROWS_AT_ONCE = 500

_COLUMNS = [
    (pa.int64(), ("id", "island", "parent", "mate")),
    (pa.string(), ("origin", "operator", "model", "directive", "idea", "status", "stage", "cause", "depth", "message")),
    (pa.float64(), ("speedup", "ci_low", "ci_high", "baseline_us", "candidate_us", "elapsed", "final_speedup")),
    (pa.string(), ("final_status", "timing", "topology", "source_hash", "source")),
]
SCHEMA = pa.schema([(name, kind) for kind, names in _COLUMNS for name in names])


def render(run: Reader, result: Result) -> dict[str, bytes]:
    """By file name."""
    parquet = io.BytesIO()
    with pq.ParquetWriter(parquet, SCHEMA) as table:
        rows = map(_row, run.trials())
        while batch := list(itertools.islice(rows, _ROWS_AT_ONCE)):
            table.write_table(pa.Table.from_pylist(batch, SCHEMA))
    return {
        "best.cu": result.best.source.encode(),
        "candidates.parquet": parquet.getvalue(),
        "summary.json": (json.dumps(result.summary(), indent=2) + "\n").encode(),
    }


def _row(trial: Trial) -> dict[str, Any]:
    candidate, verdict, final = trial.candidate, trial.verdict, trial.final
    low, high = verdict.ci or (None, None)
    return {
        **dict(candidate),
        **dict(verdict),
        "directive": str(candidate.directive) if candidate.directive else None,
        "ci_low": low,
        "ci_high": high,
        "final_speedup": final.speedup if final else None,
        "final_status": final.status if final else None,
        "elapsed": trial.elapsed,
    }
