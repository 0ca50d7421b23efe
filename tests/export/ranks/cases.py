"""Runs a script's cases on this rank, and prints how each ended. One pair of processes serves them all."""

import contextlib
import faulthandler
import os
import sys
import time
import traceback
import warnings

import torch
import torch.distributed as dist

rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def main(names, backend="gloo"):
    if torch.cuda.is_available():
        torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group(backend)
    for name, case in list(names.items()):
        if name.startswith("case_") and (not sys.argv[1:] or name[5:] in sys.argv[1:]):
            start = time.monotonic()
            torch.manual_seed(rank)
            faulthandler.dump_traceback_later(float(os.environ.get("CASE_SECONDS", 150)), exit=True)
            try:
                case()
                print(f"passed {name[5:]} in {time.monotonic() - start:.1f} s")
            except Exception:  # noqa: BLE001 - the later cases still count
                traceback.print_exc()
                print(f"FAILED {name[5:]}")
    dist.barrier()
    dist.destroy_process_group()


@contextlib.contextmanager
def counting(package, **expected):
    before = package.counters()
    yield
    changes = {name: count - before[name] for name, count in package.counters().items()}
    assert changes == {"kernel": 0, "fallback": 0} | expected, changes


@contextlib.contextmanager
def saying(text, times=1):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    assert sum(text in str(warning.message) for warning in caught) == times, [str(w.message) for w in caught]


@contextlib.contextmanager
def raising(kind, text):
    try:
        yield
    except kind as error:
        assert text in str(error), error
    else:
        raise AssertionError(f"no {kind.__name__}")


def summed(tensor):
    total = tensor.detach().float().cpu()
    dist.all_reduce(total)
    return total.to(tensor.device)
