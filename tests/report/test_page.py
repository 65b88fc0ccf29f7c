import shutil

import pytest
from playwright.sync_api import sync_playwright

from probe_resume.pipeline.core.records import Event, Grade, Requirement
from probe_resume.pipeline.report.html import write_html
from support.made_up_results import row
from support.needs import require

MARKUP = "</script></pre></title><img src=x onerror=\"document.title='ran'\">{{7*7}}"
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--no-pings",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


@pytest.fixture(scope="module")
def browser():
    require("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)


@pytest.fixture
def page(browser):
    """A tab that must see no error, no breach of the page's policy and no request but for a file."""
    tab, problems = browser.new_page(offline=True), []
    tab.on("console", lambda message: problems.append(message.text))
    tab.on("pageerror", problems.append)
    tab.on("request", lambda request: request.url.startswith("file:") or problems.append(request.url))
    yield tab
    tab.close()
    assert problems == []


def leave_files(folder, text=""):
    folder.mkdir(parents=True)
    needs = (Requirement(requirement=f"need{text}", met=False, evidence=f"evidence{text}"),)
    events = [
        {"agent": "actor", "kind": "command", "command": f"edit{text}", "text": f"output{text}"},
        {"agent": "actor", "kind": "claim", "text": f"summary{text}"},
        {"agent": "critic", "kind": "command", "command": f"probe{text}", "fork": "initial"},
        {
            "agent": "critic",
            "kind": "verdict",
            "verdict": "reject",
            "text": f"feedback{text}",
            "requirements": needs,
        },
    ]
    lines = [Event(round=1, seconds=1, **event).model_dump_json() for event in events]
    (folder / "transcript.jsonl").write_text("\n".join(lines))
    (folder / "claim-1.patch").write_text(f"+added{text}\n")
    (folder / "claim-1.log").write_text(f"logged{text}")
    grade = Grade(resolved=False, failures=(f"test_x{text}",), fail_to_pass={f"test_x{text}": "failed"})
    (folder / "claim-1.grade.json").write_text(grade.model_dump_json())


def trial_pages(run):
    write_html(run)
    return list(run.glob("report-trials/*.html"))


def tasks_shown(page):
    return page.locator("#task-table tbody td:first-child").all_inner_texts()


def test_a_trials_timeline_is_in_order_and_text_stays_text(page, run_of):
    run = run_of([row(MARKUP, "r-", model=MARKUP, tier=MARKUP, reason=MARKUP, folder="t", scripted=True)])
    leave_files(run / "t", MARKUP)
    page.goto(write_html(run).as_uri())
    assert (tasks_shown(page), page.locator("img").count()) == ([MARKUP], 0)

    page.get_by_role("link", name="Trial 0: unresolved").click()
    page.wait_for_selector(".timeline")
    text = page.locator("main").text_content()
    order = [
        "edit",
        "output",
        "summary",
        "+added",
        "test_x",
        "logged",
        "probe",
        "need",
        "evidence",
        "feedback",
    ]
    places = [text.index(word + MARKUP) for word in order]
    assert places == sorted(places)
    assert "measure no model" in text
    assert page.locator("img").count() == 0
    page.get_by_role("link", name="Back to the report").click()
    page.wait_for_selector("#task-table td")


def test_sorting_filtering_and_paging_2500_trials(page, run_of):
    rows = [
        row(
            f"t{n:03}",
            "r- a+" if n == 321 else "a+",
            trial,
            tier="hard" if n % 100 else "easy",
            cost_usd=n or None,
        )
        for n in range(500)
        for trial in range(5)
    ]
    page.goto(write_html(run_of(rows)).as_uri())
    assert len(tasks_shown(page)) == 100
    page.get_by_role("button", name="Next").click()
    assert tasks_shown(page)[0] == "t100"
    page.get_by_label("With a trial").select_option("rescued")
    assert tasks_shown(page) == ["t321"]
    page.get_by_label("With a trial").select_option("")
    page.locator("#tier").select_option("easy")
    for _ in range(2):
        page.get_by_role("button", name="Cost a trial").click()
    assert tasks_shown(page) == ["t400", "t300", "t200", "t100", "t000"]
    page.get_by_label("Search").fill("T2")
    assert tasks_shown(page) == ["t200"]


def test_charts_themes_and_a_narrow_screen(page, run_of):
    page.goto(write_html(run_of([row("a", "r- a+"), row("b", "a-")])).as_uri())
    titles = ["Pass rate by tier", "Pass rate by round", "Cost against pass rate"]
    assert page.locator("figcaption").all_inner_texts() == titles
    chart = page.locator("svg").first
    marks = [chart.locator(f".{kind} circle").first.get_attribute("cx") for kind in ("first", "last")]
    assert marks == [chart.get_by_text(tick, exact=True).get_attribute("x") for tick in ("0%", "50%")]

    backgrounds = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_nothing_outside_the_run_folder_is_read_or_written(run_of, tmp_path):
    outside = tmp_path / "outside"
    leave_files(outside, "SECRET")
    folders = ["../outside", str(outside), "link", "loop", "\0", "x" * 5000, "inside"]
    run = run_of([row(n, folder=folder) for n, folder in enumerate(folders)])
    (run / "link").symlink_to(outside)
    (run / "loop").symlink_to("loop")
    (run / "report.html").symlink_to(outside / "claim-1.patch")
    leave_files(run / "inside")
    (run / "inside/claim-1.log").unlink()
    (run / "inside/claim-1.log").symlink_to(outside / "claim-1.log")
    (only,) = trial_pages(run)
    assert "SECRET" not in only.read_text()
    assert (outside / "claim-1.patch").read_text() == "+addedSECRET\n"


def test_a_patch_that_fails_alone_shows_its_own_tests(run_of):
    run = run_of([row("a", folder="t", patch_resolved=False)])
    leave_files(run / "t")
    (run / "t/patch-alone.log").write_text("No module named helper")
    assert "No module named helper" in trial_pages(run)[0].read_text()


def test_huge_and_broken_files_still_give_a_small_page(run_of):
    run = run_of([row("a", folder="t")])
    leave_files(run / "t", "x" * 1_000_000)
    (run / "t/claim-1.patch").write_bytes(b"+\xff\x1b")
    with (run / "t/transcript.jsonl").open("a") as file:
        file.write('\n{"kind": "rep')
    text = trial_pages(run)[0].read_text()
    assert len(text) < 500_000
    assert all(words in text for words in ("bytes left out", "could not be read: 1", "+\ufffd\\x1b"))


def test_only_changed_trial_pages_are_written_again(run_of):
    run = run_of([row("a", folder="a"), row("b", folder="b")])
    leave_files(run / "a")
    leave_files(run / "b")
    before = {(page, page.stat().st_ino) for page in trial_pages(run)}
    (run / "b/claim-1.log").write_text("graded again")
    after = {(page, page.stat().st_ino) for page in trial_pages(run)}
    assert (len(after), len(before & after)) == (2, 1)
    assert sum("graded again" in page.read_text() for page, _ in after) == 1
