"""Speaks the runner's protocol with NumPy in place of a GPU, so that the evaluator's logic runs anywhere.

It knows only scale_allgather. A "binary" is JSON that says how the kernel behaves and how long it takes.
"""

import ctypes
import json
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from cuco_ray.backends.cuda import messages

FOLDER = Path(os.environ["SCRIPTED"])
PLANTED = json.loads(file.read_text()) if (file := FOLDER / "machine.json").exists() else {}


class Failure(Exception):
    pass


class ScriptedRunner:
    def __init__(self):
        self.forms, self.kernels = {}, {}

    def answer(self, request):
        match request:
            case messages.Start():
                self.start, self.local = request, range(request.first, request.first + request.count)
            case messages.NewId():
                return [tempfile.mkdtemp(dir=FOLDER)]
            case messages.Join():
                self.folder = Path(request.nccl_id.decode())
                facts = {"sms": 24, "device": 0, "lsa_team_size": self.start.ranks, "gin": 0, "peer_atomics": 1}
                facts["multimem"] = not self.start.shared_gpu
                if "refuses" in PLANTED:
                    raise Failure({"cause": "machine", "message": PLANTED["refuses"], "step": -1, "starved": False})
                return [{name: PLANTED.get(name, value) for name, value in facts.items()} for _ in self.local]
            case messages.MeasureLink():
                if PLANTED.get("dead") == request.turn:
                    raise Failure({"cause": "hang", "message": "scripted", "step": -1, "starved": False})
                pairs = ([rank, (request.turn - rank) % self.start.ranks] for rank in self.local)
                return [
                    {"latency_us": 1.0, "gb_per_s": 20.0 if pair == PLANTED.get("slow") else 100.0} for pair in pairs
                ]
            case messages.MakeBank():
                for rank in self.local:
                    with (self.folder / str(rank)).open("ab") as file:
                        file.truncate(request.bytes)
                return [str(self.folder / str(rank)) for rank in self.local]
            case messages.MakeLayout():
                self.forms[request.layout] = request.form
            case messages.Load():
                script = json.loads(Path(request.path.decode()).read_text())
                script["traced"] = request.traced
                self.kernels[request.instance] = script | {"form": self.forms[request.layout], "steps": 0, "timed": 0}
            case messages.Unload():
                del self.kernels[request.instance]
            case messages.Run():
                banks = [np.asarray(np.memmap(self.folder / str(rank), np.uint8)) for rank in range(self.start.ranks)]
                steps = request.steps[: request.count]
                device_us, host_us = zip(*(self.step(banks, *each) for each in enumerate(steps)), strict=True)
                sends = self.kernels[steps[0].instance].get("sends", False)
                reply = {"device_us": device_us, "host_us": host_us, "kernels": [], "sends": sends}
                kernel = self.kernels[steps[-1].instance]
                return [reply | {"timeline": self.timeline(kernel, rank, device_us[-1])} for rank in self.local]
        return []

    def timeline(self, kernel, rank, us):
        """A kernel, then a collective for the script's share `comm`. Rank 0 `waits` for a share of the step."""
        if not kernel["traced"]:
            return None
        if kernel.get("untraceable"):
            raise Failure({"cause": "hang", "message": "scripted", "step": -1, "starved": False})
        blocks, comm = kernel.get("blocks", 24), kernel.get("comm", 0)
        marks = [[0, 0, "work", blocks, 256], *[[0, us * (1 - comm), "ncclAllGather", 0, 0]] * bool(comm)]
        waited = 0 if rank else int(1000 * us * kernel.get("waits", 0))
        probes = [[2000, 2000 + waited, block, 1, 0, "open() of the round"] for block in range(blocks) if waited]
        return {"marks": [*marks, [0, us, "", 0, 0]], "stamps_ns": 1000 * us + 4000, "probes": probes}

    def step(self, banks, index, order):
        kernel, (output, x) = self.kernels[order.instance], order.tensors[:2]
        kernel["steps"] += 1
        kernel["timed"] += order.timed
        y = np.concatenate([2 * bank[x.source : x.source + x.bytes].view(np.float32) + 1 for bank in banks])
        facts = {name: getattr(order, name) for name in ("timed", "delay", "object")}
        facts |= {"n": order.dims[0], "ranks": len(banks), "processes": len(banks) // len(self.local)}
        facts |= {"step": kernel["steps"], "form": kernel["form"], "prepared": order.prepare, "zeros": 1 in y}
        if (FOLDER / "link down").exists():
            raise Failure({"cause": "hang", "message": "scripted", "step": index, "starved": False})
        if all(facts[name] == value for name, value in kernel.get("when", {"n": -1}).items()):
            self.misbehave(kernel, index, y)
        if output.snapshot >= 0:
            for rank in self.local:
                banks[rank][output.snapshot : output.snapshot + y.nbytes] = y.view(np.uint8)

        device_us = kernel["us"][kernel["form"] % len(kernel["us"])] * random.uniform(0.99, 1.01)
        host_us = kernel.get("host_us", 1)
        if kernel["steps"] % 10 == 0:
            device_us, host_us = kernel.get("tenth_us", device_us), kernel.get("tenth_host_us", host_us)
        if order.timed and kernel["timed"] in kernel.get("slow_timed", ()):
            device_us *= 100
        if y.tobytes() not in (seen := kernel.setdefault("seen", set())):
            device_us = kernel.get("unseen_us", device_us)
            seen.add(y.tobytes())
        return device_us, host_us

    def misbehave(self, kernel, index, y):
        if kernel.get("once"):
            if (mark := FOLDER / f"failed {self.start.first}").exists():
                return
            mark.touch()
        time.sleep(kernel.get("sleeps", 0))
        while kernel.get("floods"):
            print("x" * 100_000, file=sys.stderr)
        if "dies" in kernel:
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            os.kill(os.getpid(), kernel["dies"])
        if "reports" in kernel:
            starved = kernel.get("starved", False)
            raise Failure({"cause": kernel["reports"], "message": "scripted", "step": index, "starved": starved})
        y[-1] += 1


if __name__ == "__main__":
    runner = ScriptedRunner()
    with os.fdopen(int(sys.argv[1]), "rb") as requests, os.fdopen(int(sys.argv[2]), "w") as replies:
        while head := requests.read(ctypes.sizeof(messages.Envelope)):
            envelope = messages.Envelope.from_buffer_copy(head)
            request = messages.REQUESTS[envelope.request].from_buffer_copy(requests.read(envelope.bytes))
            try:
                reply = {"results": runner.answer(request)}
            except Failure as failure:
                reply = failure.args[0]
            print(json.dumps(reply), file=replies, flush=True)
