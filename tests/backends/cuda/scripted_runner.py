"""Speaks the runner's protocol with NumPy in place of a GPU, so that the evaluator's logic runs anywhere.

It knows only scale_allgather. A "binary" is JSON that says how the kernel behaves and how long it takes.
"""

import json
import os
import random
import shlex
import sys
import tempfile
from pathlib import Path

import numpy as np


class ScriptedRunner:
    def __init__(self):
        self.layouts, self.kernels, self.banks = {}, {}, []
        self.last_output = None

    def team(self, words):
        self.ranks, first, count = (int(next(words)) for _ in range(3))
        self.local = range(first, first + count)
        return []

    def id(self, words):
        return [tempfile.mkdtemp(dir=os.environ["CUCO_RAY_CACHE"])]

    def join(self, words):
        self.folder = Path(next(words))
        facts = {"sms": 24, "device": 0, "lsa_team_size": self.ranks, "gin": 0, "multimem": 0}
        return [facts for _ in self.local]

    def link(self, words):
        return [{"latency_us": 1.0, "gb_per_s": 100.0}]

    def bank(self, words):
        size = int(next(words))
        for rank in self.local:
            with (self.folder / str(rank)).open("ab") as file:
                file.truncate(size)
        return [str(self.folder / str(rank)) for rank in self.local]

    def layout(self, words):
        number = next(words)
        self.layouts[number] = int(next(words))

    def load(self, words):
        number, layout = next(words), next(words)
        self.kernels[number] = json.loads(Path(next(words)).read_text()) | {"form": self.layouts[layout], "steps": 0}

    def construct(self, words):
        pass

    def unload(self, words):
        del self.kernels[next(words)]

    def run(self, words):
        banks = [np.memmap(self.folder / str(rank), np.uint8) for rank in range(self.ranks)]
        times = []
        next(words)
        for index in range(int(next(words))):
            kernel = self.kernels[next(words)]
            timed, prepared, disturbance, _, _, _, _, n, _ = (int(next(words)) for _ in range(9))
            _, _, snapshot, size, source, _ = (int(next(words)) for _ in range(6))
            kernel["steps"] += 1
            facts = {"n": n, "ranks": self.ranks, "timed": timed, "step": kernel["steps"], "disturbance": disturbance}
            facts["processes"] = self.ranks // len(self.local)
            y = np.concatenate([2 * bank[source : source + size].view(np.float32) + 1 for bank in banks])
            facts |= {"form": kernel["form"], "prepared": prepared}
            if (self.folder.parent / "link down").exists():
                return {"cause": "hang", "message": "scripted", "step": index}
            if all(facts[name] == value for name, value in kernel.get("when", {"n": -1}).items()):
                if "dies" in kernel:
                    os.kill(os.getpid(), kernel["dies"])
                if "reports" in kernel:
                    return {"cause": kernel["reports"], "message": "scripted", "step": index}
                y[-1] += 1
            if snapshot >= 0:
                for rank in self.local:
                    banks[rank][snapshot : snapshot + y.nbytes] = y.view(np.uint8)
            device_us = kernel["us"][kernel["form"] % len(kernel["us"])] * random.uniform(0.99, 1.01)
            host_us = kernel.get("host_us", 1)
            if kernel["steps"] % 10 == 0:
                device_us, host_us = kernel.get("tenth_us", device_us), kernel.get("tenth_host_us", host_us)
            if y.tobytes() not in (seen := kernel.setdefault("seen", set())):
                device_us = kernel.get("unseen_us", device_us)
                seen.add(y.tobytes())
            times.append([device_us, host_us])
        return [{"times": times, "kernels": []} for _ in self.local]


if __name__ == "__main__":
    runner = ScriptedRunner()
    with os.fdopen(int(sys.argv[1])) as requests, os.fdopen(int(sys.argv[2]), "w") as replies:
        for line in requests:
            command, _, *rest = shlex.split(line)
            result = getattr(runner, command)(iter(rest))
            print(
                json.dumps(result if isinstance(result, dict) else {"results": result or []}), file=replies, flush=True
            )
