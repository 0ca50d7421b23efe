"""Every Python block of the manual runs as it stands. tests/export runs those of export.md, which need an export."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from cuco_ray import workloads
from cuco_ray.backends import cache

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/**/*.md")])
SNIPPETS = [
    pytest.param(code, id=f"{page.relative_to(ROOT)}-{number}", marks=[pytest.mark.ray] * ("cuco_ray" in code))
    for page in PAGES
    if page.name != "export.md"
    for number, code in enumerate(re.findall(r"(?ms)^```py(?:thon)?\n(.*?)^```", page.read_text()), 1)
]


@pytest.mark.parametrize("code", SNIPPETS)
def test_a_snippet_runs(code, tmp_path):
    (script := tmp_path / "snippet.py").write_text(code)
    if "def example_inputs" in code:
        pytest.importorskip("torch")
        assert "nccl" in workloads.load(script).baseline
        return
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "HOME": str(tmp_path), "CUCO_RAY_CACHE": str(cache.root())}
    done = subprocess.run([sys.executable, script], cwd=tmp_path, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "code", page.read_text())
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], (
                path,
                anchor,
            )
