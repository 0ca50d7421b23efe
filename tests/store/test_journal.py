import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cuco_ray.model.plan import Plan
from cuco_ray.model.result import Exchange
from cuco_ray.store.journal import Journal
from cuco_ray.store.reader import Reader
from tests.store.records import add_trial, begin, verdict


@pytest.fixture
def journal(tmp_path):
    with Journal.create(tmp_path) as created:
        begin(created)
        yield created


def exchange(system, task, reply):
    messages = ({"role": "system", "content": system}, {"role": "user", "content": task})
    counts = {"prompt_tokens": 10, "reply_tokens": 2, "cost": 0.5, "seconds": 1.0}
    names = {"candidate": 1, "purpose": "diff", "model": "m", "temperature": None}
    return Exchange(messages=messages, reply=reply, truncated=False, **names, **counts)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(texts=st.lists(st.text() | st.just("'); DROP TABLE trials; --\0\r\n"), min_size=3, max_size=3))
def test_any_text_comes_back_as_it_went_in(tmp_path_factory, texts):
    plan = Plan(id=1, island=0, parent=0, operator="diff", source=texts[0], system=texts[1], task=texts[2])
    with Journal.create(tmp_path_factory.mktemp("run")) as journal:
        journal.add_plans([plan])
        journal.add_exchange("key", exchange(*texts))
        assert list(journal.plans()) == [plan]
        assert list(journal.exchanges(1)) == [journal.recorded_reply("key")] == [exchange(*texts)]


def test_the_stable_part_of_prompts_is_stored_once(journal, tmp_path):
    journal.db.execute("PRAGMA wal_checkpoint")
    before = (tmp_path / "run.db").stat().st_size
    for number in range(100):
        journal.add_exchange(str(number), exchange("x" * 50_000, f"task {number}", "reply"))
    assert journal.usage().cost == 50
    journal.db.execute("PRAGMA wal_checkpoint")
    assert (tmp_path / "run.db").stat().st_size - before < 200_000


def test_a_plan_is_pending_until_its_verdict_and_keeps_its_id(journal):
    journal.add_plans(Plan(id=number, island=0, parent=0, operator="knobs", source="") for number in (1, 2))
    add_trial(journal, 1, 1.5)
    assert [plan.id for plan in journal.plans(pending=True)] == [2]
    assert (journal.next_id(), journal.find("code 1"), journal.find("code 2")) == (3, 1, None)


def test_a_rebuilt_island_hears_the_final_verdict(journal):
    add_trial(journal, 1, 1.5)
    journal.add_final(1, verdict(None))
    first = journal.news(0, limit=1)
    ((_, heard),) = journal.news(first.last, limit=10).rows
    assert heard == verdict(None).model_dump_json()


def test_a_reader_sees_one_moment(journal, tmp_path):
    with Reader.open(tmp_path) as run:
        assert run.progress().candidates == 1
        add_trial(journal, 1, 1.5)
        assert len(list(run.trials())) == 1
