"""Every candidate and prompt of a run, packed for the page's script.

Kernels and prompts differ from each other in a few lines, so each distinct line is stored once.
"""

import base64
import difflib
import gzip
import json
from collections import defaultdict
from typing import Any

from cuco_ray.model.result import Exchange, Trial
from cuco_ray.model.verdict import Verdict

Row = dict[str, Any]


class Payload:
    def __init__(self) -> None:
        self._lines: dict[str, int] = {}
        self._texts: dict[str, int] = {}  # a text is the differences between its lines' numbers
        self._rows: dict[int, Row] = {}
        self._sources: dict[int, str] = {}
        self._exchanges: dict[str, list[Row]] = defaultdict(list)

    def add_trial(self, trial: Trial) -> None:
        candidate = trial.candidate
        self._sources[candidate.id] = candidate.source
        self._rows[candidate.id] = {
            **candidate.model_dump(include={"id", "island", "parent", "mate", "origin", "operator", "model", "idea"}),
            "directive": str(candidate.directive or ""),
            "source": self._text(candidate.source),
            "elapsed": round(trial.elapsed, 2),
            "verdict": self._verdict(trial.verdict),
            "final": self._verdict(trial.final) if trial.final else None,
        }

    def add_exchange(self, exchange: Exchange) -> None:
        self._exchanges["run" if exchange.candidate is None else str(exchange.candidate)].append(
            {
                **exchange.model_dump(exclude={"candidate", "messages", "reply"}),
                "messages": [(message["role"], self._text(message["content"])) for message in exchange.messages],
                "reply": self._text(exchange.reply),
            }
        )

    def lineage(self, candidate: int) -> list[Row]:
        """From a starting point down to `candidate`."""
        rows: dict[int, Row] = {}
        while candidate in self._rows and candidate not in rows:
            rows[candidate] = self._rows[candidate]
            candidate = rows[candidate]["parent"]
        return list(reversed(rows.values()))

    def packed(self, lineage: list[Row]) -> str:
        """Gzipped JSON in base64, in which no markup can hide."""
        data = {
            "lines": list(self._lines),
            "texts": list(self._texts),
            "candidates": [row | {"hunks": self._hunks(row)} for row in self._rows.values()],
            "exchanges": self._exchanges,
            "lineage": [row["id"] for row in lineage],
        }
        return base64.b64encode(gzip.compress(json.dumps(data, separators=(",", ":")).encode(), 6, mtime=0)).decode()

    def _hunks(self, row: Row) -> list[Any]:
        """Its changes from its parent, or from the baseline, as difflib's groups of opcodes."""
        after = self._sources[row["id"]]
        before = self._sources.get(row["parent"] or 0, after)
        old, new = (text.removesuffix("\n").split("\n") for text in (before, after))
        return list(difflib.SequenceMatcher(None, old, new).get_grouped_opcodes())

    def _verdict(self, verdict: Verdict) -> Row:
        fields = verdict.model_dump(exclude={"checks", "retry", "topology", "profile"})
        return fields | {"checks": self._text("\n".join(verdict.checks))}

    def _text(self, text: str) -> int:
        numbers = [self._lines.setdefault(line, len(self._lines)) for line in text.removesuffix("\n").split("\n")]
        steps = " ".join([str(number - before) for before, number in zip([0, *numbers], numbers, strict=False)])
        return self._texts.setdefault(steps, len(self._texts))
