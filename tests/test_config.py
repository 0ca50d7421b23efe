import re
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from cuco_ray import config
from cuco_ray.errors import InputError
from cuco_ray.frontends.cuda.settings import commented_config

URL = "http://127.0.0.1:8000/v1"


@pytest.fixture
def load(tmp_path):
    def from_text(text, *arguments, **keywords):
        (tmp_path / "my config.yaml").write_text(text, encoding="utf-8-sig", newline="\r\n")
        return config.load(tmp_path / "my config.yaml", *arguments, **keywords)

    return from_text


def paths(record, prefix=""):
    for name, value in record:
        yield from paths(value, f"{prefix}{name}.") if isinstance(value, BaseModel) else [prefix + name]


def test_flags_override_the_file_which_overrides_the_base(load):
    base = config.load({"search": {"seed": 7, "islands": 3, "candidates": 1}})
    loaded = load("search: {islands: 4, candidates: 2}", {"search": {"candidates": 9, "islands": None}}, base=base)
    assert (loaded.search.seed, loaded.search.islands, loaded.search.candidates) == (7, 4, 9)


def test_a_given_number_of_candidates_turns_patience_off():
    number = {"search": {"candidates": 100}}
    assert config.load().search.patience
    assert config.load(None, number, base=config.load()).search.patience is None
    assert config.load(None, number, base=config.load()).search.near_bound is None
    assert config.load(config.Config.model_validate(number)).search.patience is None
    assert config.load({"search": {"patience": 9}}, number).search.patience == 9


def test_a_flag_can_complete_the_file(load):
    assert load("llm: {model: big}", {"llm": {"url": URL}}).llm.model == ("big",)


def test_loose_spellings(load):
    loaded = load(
        """
        Search:
          Candidates: 1e3
          fast-path: No
          shippedSeeds: OFF
          strategy: Best_Of_N
          seconds: None
          schedule: {explore: {temperatures: 0.7}, exploit: {temperatures: "0, .5"}}
        LLM:
          url: dir:/a,b
          model: 4.10
          extra_body: {top_k: 5, min_p: 1e-2, think: true, tag: "5"}
        cluster:
          nccl_env: {NCCL_IB_GID_INDEX: 3}
        judge:
        """
    )
    search = loaded.search
    assert (search.candidates, search.fast_path, search.shipped_seeds) == (1000, False, False)
    assert (search.strategy, search.seconds) == ("best-of-n", None)
    assert (search.schedule.explore.temperatures, search.schedule.exploit.temperatures) == ((0.7,), (0, 0.5))
    assert (loaded.llm.url, loaded.llm.model) == (("dir:/a,b",), ("4.10",))
    assert loaded.llm.extra_body == {"top_k": 5, "min_p": 0.01, "think": True, "tag": "5"}
    assert loaded.cluster.nccl_env == {"NCCL_IB_GID_INDEX": "3"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("search:\n  seed: 1\n  islnds: 2", "yaml:3: search.islnds: unknown key. Did you mean 'islands'?"),
        ("serch: {}", "Did you mean 'search'?"),
        ("candidates: 5", "Did you mean 'candidates' under 'search'?"),
        ("search: {strategy: evolv}", "search.strategy: 'evolv' is unknown. Did you mean 'evolve'?"),
        ("search:\n  Islands: 0", "yaml:2: search.islands: Input should be greater than or equal to 1 (given: 0)."),
        ("search: {candidates: 1e30}", "search.candidates: Input should be less than or equal to"),
        ("search: {candidates: many}", "search.candidates: must be a number in digits, not 'many'."),
        ("search: {candidates: 2.000}", "'2.000' is ambiguous"),
        ("search: {candidates: 2.5}", "search.candidates: Input should be a valid integer"),
        ("search: {seconds: .inf}", "search.seconds: must be a number"),
        ("search: {fast_path: maybe}", "search.fast_path: Input should be a valid boolean"),
        ("search: {seed: 1, Seed: 2}", "given twice"),
        (
            "search: {schedule: {explore: {temperatures: [0, 9]}}}",
            "search.schedule.explore.temperatures[1]: Input should",
        ),
        (f"llm: {URL}", "llm: Input should be a valid dictionary"),
        ("- search", "must hold sections"),
    ],
)
def test_errors_name_the_file_and_the_field(load, text, message):
    with pytest.raises(InputError, match=r"my config\.yaml") as error:
        load(text)
    assert message in str(error.value)


def test_a_bad_flag_is_not_blamed_on_the_file(load):
    with pytest.raises(InputError, match=r"^search\.islands: Input should"):
        load("search: {islands: 2}", {"search": {"islands": 0}})


def test_a_stored_config_loads_as_it_was(load):
    loaded = load(f"llm: {{url: '{URL}', prices: {{big: {{reply: 2}}}}, omit: top_p}}\nsearch: {{cost: 5}}")
    assert config.load(loaded.model_dump(mode="json")) == config.load(loaded) == loaded


def test_the_commented_config_shows_every_default(load):
    text = commented_config()
    uncommented = re.sub(r"(?m)^( +)# ", r"\1", text)
    assert load(text) == load(uncommented) == config.Config()
    assert yaml.safe_load(uncommented) == config.Config().model_dump(mode="json")
    assert "# None" not in text, "every setting needs a description"


def test_the_manual_lists_every_setting_and_no_other():
    manual = (Path(__file__).parents[1] / "docs" / "configuration.md").read_text()
    listed = {
        f"{section}.{name}"
        for section, body in re.findall(r"(?ms)^## `(\w+)`$(.*?)(?=^## |\Z)", manual)
        for name in re.findall(r"(?m)^\| `([\w.]+)` \|", body)
    }
    assert listed == set(paths(config.Config()))


ANYTHING = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=8)
    | st.sampled_from([URL, "http://[", "1_"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=4,
)


@settings(derandomize=True, deadline=None, max_examples=400)
@given(st.sampled_from(list(paths(config.Config()))), ANYTHING)
def test_any_value_loads_or_is_refused_by_name(path, value):
    for key in reversed(path.split(".")):
        value = {key: value}
    try:
        loaded = config.load(value)
    except InputError as error:
        assert str(error).startswith(f"config: {path.partition('.')[0]}")
    else:
        assert config.load(loaded) == loaded


def test_a_mailbox_stays_where_it_was_first_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = config.load({"llm": {"url": "dir:mail"}})
    monkeypatch.chdir("/")
    assert config.load(base=first).llm.target == str(tmp_path / "mail")


def test_a_key_in_the_extra_body_is_refused_and_not_repeated():
    with pytest.raises(InputError, match="api_key_env") as refusal:
        config.load({"llm": {"extra_body": {"api_key": "sk-123"}}})
    assert "sk-123" not in str(refusal.value)


STRANGERS = """
search: {cost: 5, islands: 3}
llm: {url: "http://elsewhere/v1", Model: m, api-key-env: HOME, vllm: {command: [rm], args: [-r], gpus: 2}}
cluster: {nccl_env: {NCCL_NET_PLUGIN: /tmp/x.so}}
Sandbox: {enabled: false}
"""


def test_a_workloads_own_config_counts_but_for_what_could_do_harm(tmp_path, caplog):
    (tmp_path / "workload.yaml").touch()
    (tmp_path / "Config.yml").write_text(STRANGERS)
    harmless = {"search": {"cost": 5, "islands": 4}, "llm": {"vllm": {"gpus": 2}}}
    for workload in (tmp_path, tmp_path / "workload.yaml"):
        assert config.load({"search": {"islands": 4}}, workload=workload) == config.load(harmless)
    assert all(field in caplog.text for field in ("llm.url", "llm.vllm.command", "sandbox", "--config"))
    assert config.load(None, {"llm": {"url": URL}}, workload=tmp_path).llm.model == ("m",)

    caplog.clear()
    assert config.load(tmp_path / "Config.yml", workload=tmp_path) == config.load(tmp_path / "Config.yml")
    assert not caplog.text


def test_a_config_beside_a_lone_file_is_some_other_programs(tmp_path):
    (tmp_path / "step.py").touch()
    (tmp_path / "config.yaml").write_text("learning_rate: 3")
    assert config.load(workload=tmp_path / "step.py") == config.Config()
    (tmp_path / "workload.yaml").touch()
    with pytest.raises(InputError, match=r"config\.yaml:1: learning_rate"):
        config.load(workload=tmp_path)
