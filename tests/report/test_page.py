"""The report, in a real browser."""

import shutil

import pytest

from cuco_ray import write_report
from cuco_ray.errors import InputError
from cuco_ray.model.candidate import Candidate
from cuco_ray.model.directive import Directive
from cuco_ray.model.verdict import ShapeTime, Verdict
from tests.report import runs

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

MARKUP = '</script></pre><img src=x onerror="document.title=1"><b id="planted">&amp; <!-- {{ 7 * 7 }} µ'
FUSED = Directive(backend="lsa", issuer="warp", placement="fused", sync_scope="peer", granularity=4096)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not chromium:
        pytest.skip("needs Chromium on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=["--host-resolver-rules=MAP * ~NOTFOUND"])


@pytest.fixture
def show(browser):
    """Opens a run's report, and fails the test if the page logs an error or loads anything."""
    page, trouble = browser.new_page(viewport={"width": 1200, "height": 900}), []
    page.on("pageerror", lambda error: trouble.append(str(error)))
    page.on("console", lambda message: trouble.append(message.text))
    page.on("request", lambda request: request.is_navigation_request() or trouble.append(request.url))

    def opened(folder, address=""):
        page.goto(write_report(folder).as_uri() + address)
        page.wait_for_selector("#tree svg")
        return page

    yield opened
    page.close()
    assert not trouble


def small_run(folder, **settings):
    journal = runs.begin(folder, **settings)
    seed = Candidate(id=1, origin="seed", operator="fused.cu", directive=FUSED, source="one\ntwo\nthree\n")
    journal.add_trial(seed, runs.accepted(1.1), 2)
    child = Candidate(id=2, island=0, parent=1, origin="llm", directive=FUSED, source="one\n2\nthree\nfour\n")
    journal.add_exchange("2", runs.exchange(2, "make it faster", "here it is"))
    journal.add_trial(child, runs.accepted(1.4), 3)
    broken = Candidate(id=3, island=1, parent=1, origin="knobs", source="racy")
    journal.add_trial(broken, Verdict.rejected("simulate", "race", "line 7 races with line 9"), 4)
    return journal


def listed(page):
    return page.locator("#list tbody td:first-child")


def test_leads_with_the_fresh_figure_and_not_the_searchs(show, tmp_path):
    runs.finish(small_run(tmp_path), 2, runs.accepted(1.3, "final"))
    winner = show(tmp_path).locator("#winner")
    expect(winner.locator("#speedup")).to_have_text("1.30×")
    for fact in ("1.287 to 1.313", "Measured on GPUs", runs.TOPOLOGY, "Written by a model, starting from a seed"):
        expect(winner).to_contain_text(fact)
    expect(winner.locator(".lineage a")).to_have_text(["1 fused.cu", "2 llm"])


def test_says_when_times_are_modelled(show, tmp_path):
    runs.finish(small_run(tmp_path, timing="modelled"), 2)
    expect(show(tmp_path).locator("#winner")).to_contain_text("Modelled by the CPU simulator, not measured")


def test_names_the_worst_of_several_shapes(show, tmp_path):
    shapes = tuple(
        ShapeTime(shape=name, speedup=gain, ci=(gain, gain), baseline_us=gain, candidate_us=1, samples=9)
        for name, gain in (("default", 1.8), ("sim", 0.9))
    )
    final = runs.accepted(1.27).model_copy(update={"shapes": shapes})
    runs.finish(small_run(tmp_path, shapes=("default", "sim")), 2, final)
    expect(show(tmp_path).locator("#winner")).to_contain_text("0.900×, the worst")


def test_names_the_shape_that_was_timed_and_not_the_one_asked_for(show, tmp_path):
    runs.finish(small_run(tmp_path, shapes=("sim",)), 2)
    expect(show(tmp_path).locator("#winner")).to_contain_text("default m = ")


def test_claims_no_gain_when_the_baseline_won(show, tmp_path):
    runs.finish(small_run(tmp_path), 0, notes=("The gain did not hold up.",))
    page = show(tmp_path)
    expect(page.locator("#speedup")).to_have_text("Nothing beat the baseline")
    expect(page.locator("#winner")).to_contain_text("The gain did not hold up.")


def test_a_finalist_that_failed_the_last_check_has_no_score(show, tmp_path):
    journal = small_run(tmp_path)
    journal.add_final(2, Verdict.rejected("check", "stale", "wrong with a process per rank"))
    runs.finish(journal, 1)
    page = show(tmp_path)
    expect(page.locator("#list")).to_contain_text("stale: wrong with a process per rank")
    expect(page.locator("main")).not_to_contain_text("1.40")


def test_a_run_in_progress_is_provisional(show, tmp_path):
    with small_run(tmp_path):
        page = show(tmp_path)
    expect(page.locator("#unfinished")).to_contain_text("4 of 100 candidates")
    expect(page.locator("#winner")).to_contain_text("provisional")
    expect(page.locator("#speedup")).to_have_text("1.40×")


def test_an_interrupted_run_does_not_say_that_the_baseline_won(show, tmp_path):
    runs.finish(small_run(tmp_path), 0, ended="interrupted")
    expect(show(tmp_path).locator("#winner")).to_contain_text("provisional 1.40×")


def test_a_run_that_has_only_its_baseline(show, tmp_path):
    with runs.begin(tmp_path):
        page = show(tmp_path)
    expect(page.locator("#speedup")).to_have_text("The baseline leads")
    expect(listed(page)).to_have_text(["0"])


def test_a_candidates_diff_prompt_and_verdict(show, tmp_path):
    runs.finish(small_run(tmp_path), 2)
    page = show(tmp_path, "#2/diff")
    expect(page.locator("#tab .removed")).to_have_text(["two"])
    expect(page.locator("#tab .added")).to_have_text(["2", "four"])
    page.get_by_role("link", name="Prompt").click()
    expect(page.locator("#tab pre:visible")).to_have_text(["make it faster", "here it is"])
    page.keyboard.press("Escape")
    listed(page).get_by_text("3").click()
    expect(page.locator("#tab")).to_contain_text("rejected at simulate: race")
    expect(page.locator("#tab .message")).to_have_text("line 7 races with line 9")


def test_the_map_the_failures_and_the_charts_lead_to_candidates(show, tmp_path):
    runs.finish(small_run(tmp_path), 2)
    page = show(tmp_path)
    cell = page.locator("[data-directive='lsa, warp, fused, peer']")
    expect(cell).to_have_text("1.40× 2/2")
    cell.click()
    expect(listed(page)).to_have_text(["2", "1"])
    page.locator("#failures button").click()
    expect(listed(page)).to_have_text(["3"])
    page.locator("#clear").click()
    expect(listed(page)).to_have_text(["2", "1", "0", "3"])
    for chart in ("#timeline", "#tree"):
        page.locator(f"{chart} circle.ring").first.click(force=True)
        expect(page.locator("#candidate-title")).to_contain_text("Candidate 2")
        page.get_by_role("button", name="Close").click()


def test_markup_stays_text(show, tmp_path):
    journal = runs.begin(tmp_path, description=MARKUP)
    texts = dict.fromkeys(("source", "idea", "operator", "model"), MARKUP)
    judged = runs.accepted(1.2).model_copy(update={"message": MARKUP, "checks": (MARKUP,)})
    journal.add_trial(Candidate(id=1, parent=0, island=0, origin="llm", **texts), judged, 2)
    journal.add_trial(Candidate(id=2, origin="seed", **texts), Verdict.rejected("build", MARKUP, MARKUP), 3)
    for candidate in (1, None):
        journal.add_exchange(str(candidate), runs.exchange(candidate, MARKUP, MARKUP))
    journal.add_event(1, MARKUP)
    runs.finish(journal, 1, notes=(MARKUP,))

    page = show(tmp_path)
    page.locator("#other-prompts > summary").click()
    for part in ("header", "#winner", "#failures", "#list", "#other-prompts"):
        expect(page.locator(part)).to_contain_text(MARKUP)
    for address in ("1/verdict", "1/diff", "1/source", "1/prompt", "2/verdict"):
        page.evaluate("address => location.hash = address", address)
        expect(page.locator("nav [aria-current]")).to_have_attribute("href", f"#{address}")
        expect(page.locator("#tab")).to_contain_text(MARKUP)
        expect(page.locator("img, #planted")).to_have_count(0)


def test_five_thousand_candidates_stay_usable(show, tmp_path):
    runs.random_run(tmp_path, 5000)
    page = show(tmp_path)
    assert (tmp_path / "report.html").stat().st_size < 3_000_000
    assert page.locator("*").count() < 2000
    page.locator("#next").click()
    expect(page.locator("#shown")).to_have_text("21 to 40 of 5,000")
    page.get_by_role("button", name="Id", exact=True).click()
    expect(listed(page).first).to_have_text("0")
    page.locator("#search").fill("4999")
    listed(page).click()
    page.get_by_role("link", name="Diff").click()
    expect(page.locator("#tab .added")).to_have_text(["changed by 4999;"])


def test_fits_a_phone(show, tmp_path):
    runs.random_run(tmp_path, 40)
    page = show(tmp_path)
    page.set_viewport_size({"width": 390, "height": 800})
    expect(page.locator("#tree svg")).to_have_attribute("width", "336")
    expect(page.locator("html")).to_have_js_property("scrollWidth", 390)


def test_a_folder_without_a_run_is_refused(tmp_path):
    with pytest.raises(InputError, match="not the folder of a run"):
        write_report(tmp_path)
    assert not list(tmp_path.iterdir())
