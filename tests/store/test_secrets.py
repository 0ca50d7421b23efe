import contextlib
import json
import shutil
import sqlite3

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cuco_ray
from cuco_ray import config, jobs
from cuco_ray.errors import InputError
from cuco_ray.model.candidate import Candidate
from cuco_ray.model.verdict import Verdict
from cuco_ray.store import folder, secrets
from cuco_ray.store.journal import Journal
from tests.actors.standin import ROOT
from tests.store.records import begin

SECRET = "opensesame"
URL = f"https://gateway.example/{SECRET}/v1"
PLAIN = {
    "url": "https://host.example/openai/v1/",
    "extra_body": {"reasoning_effort": "high", "top_k": 20, "chat_template_kwargs": {"enable_thinking": False}},
    "vllm": {"args": ["--max-model-len", "32768", "--dtype=bfloat16", "--max-num-batched-tokens", "8192"]},
}


def dumped(llm):
    return config.load({"llm": llm}).model_dump(mode="json")


def test_common_settings_are_saved_whole():
    assert secrets.hide(dumped(PLAIN)) == dumped(PLAIN)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(secret=st.from_regex(r"[A-Z][\w+-]{5,20}|\d{10,20}", fullmatch=True), name=st.sampled_from(["user", "hf-token"]))
def test_a_secret_is_hidden_under_any_name_and_comes_back(secret, name):
    words = [f"--{name}", secret, f"--{name}={secret}", "--config", json.dumps({name: secret})]
    vllm = {"args": words, "command": ["env", f"X={secret}", "vllm"]}
    whole = dumped({"url": f"http://h/{secret}/v1", "extra_body": {"a": [{name: secret}]}, "vllm": vllm})
    hidden = secrets.hide(whole)
    assert secret not in json.dumps(hidden, ensure_ascii=False)
    assert len(secrets.missing(hidden)) == 4
    assert secrets.hide(hidden) == hidden
    assert secrets.restore(hidden, whole) == whole


def test_resume_finds_secrets_in_the_config_file_or_asks(tmp_path):
    (file := tmp_path / "mine.yaml").write_text(json.dumps({"llm": {"extra_body": {"user": SECRET}}}))
    first = config.load(file, flag := {"llm": {"url": URL}})
    with Journal.create(tmp_path) as journal:
        begin(journal)
        journal.add_facts(config=first, config_file=str(file))
        journal.add_event(0, f"{URL} is slow")
        journal.add_trial(Candidate(id=1, origin="llm", source=""), Verdict.error("propose", "refused", URL), 0)

        assert jobs.resumed_config(journal, None, flag) == first
        with pytest.raises(InputError, match=r"^llm\.url may hold a secret.*--llm"):
            jobs.resumed_config(journal, None, {})
        file.unlink()
        with pytest.raises(InputError, match=r"^llm\.extra_body may hold a secret.*--config"):
            jobs.resumed_config(journal, None, flag)
    assert SECRET.encode() not in (tmp_path / "run.db").read_bytes()


def test_format_1_shows_no_secret_and_loses_it_when_it_is_upgraded(tmp_path):
    out = shutil.copytree(ROOT / "examples/replay/run", tmp_path / "run")
    with contextlib.closing(sqlite3.connect(out / "run.db")) as db, db:
        db.execute("UPDATE facts SET value = json_set(value, '$.llm.url[0]', ?) WHERE name = 'config'", (URL,))
    assert SECRET not in cuco_ray.write_report(out).read_text()
    with contextlib.closing(folder.RunFolder(out, "resume")) as run:
        llm = jobs.resumed_config(run.journal, None, {}).llm
        assert (llm.url, llm.api_key_env) == ((URL,), None)
        run.upgrade()
        assert jobs.resumed_config(run.journal, None, {"llm": {"url": URL}}).llm == llm
    assert SECRET.encode() not in (out / "run.db").read_bytes()
    assert (out / "run.db").stat().st_mode & 0o777 == 0o600
