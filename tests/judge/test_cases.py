"""Kinds of bug that real libraries shipped. With default settings, the simulator accepts each kernel in an accept/
folder of cases/ and rejects each in a reject/ folder.

A case's folder is a workload, or is named after a built-in one. A kernel's lines `// says: REGEX` must each match
"cause: message".
"""

import functools
import re
from pathlib import Path

import pytest

from cuco_ray import api
from cuco_ray.backends.cascade import Cascade
from cuco_ray.config import Config

KERNELS = sorted(Path(__file__).parent.glob("cases/*/*/*.cu"))


def workload_of(folder):
    return folder if (folder / "workload.yaml").exists() else folder.name


@functools.cache
def judge_of(folder):
    return Cascade(api.make_job(workload_of(folder), Config(), backend="sim"))


@pytest.mark.parametrize("path", KERNELS, ids=lambda path: "-".join((*path.parts[-3:-1], path.stem)))
def test_verdict(path):
    source = path.read_text()
    verdict = judge_of(path.parents[1]).judge(source, "full")
    said = f"{verdict.cause}: {verdict.message}"
    assert verdict.status == {"accept": "ok", "reject": "rejected"}[path.parent.name], said
    for pattern in re.findall(r"^// says: (.+)$", source, re.MULTILINE):
        assert re.search(pattern, said), said
