"""The HTML page, in Chromium and in Firefox."""

import re

import pytest
from gilscope.analysis.views.html import timeline_data, wait_parts
from gilscope.tracefile.events import Type
from gilscope.tracefile.levels import Level
from selenium.webdriver import Keys
from selenium.webdriver.common.actions.wheel_input import ScrollOrigin

import gilscope
from tests.analysis.history import GIL, MS, History
from tests.live.harness import CASES, PROGRAMS, record
from tests.pythons import python_for
from tests.views import browsers, scenes


@pytest.fixture(scope="module", params=["chromium", pytest.param("firefox", marks=pytest.mark.full)])
def browser(request, tmp_path_factory):
    with getattr(browsers, request.param)(tmp_path_factory.mktemp("profile")) as browser:
        browser.errors = []
        browser.script.add_javascript_error_handler(browser.errors.append)
        yield browser


@pytest.fixture
def page(browser, tmp_path):
    yield browsers.Page(browser, tmp_path / "report.html")
    errors, browser.errors[:] = list(browser.errors), []
    assert errors == []
    # Chromium's log also has any request, which the page's policy refuses.
    log = browser.get_log("browser") if browser.name == "chrome" else []
    assert [
        each for each in log if each["level"] != "INFO" and "willReadFrequently" not in each["message"]
    ] == []


def parts(page):
    """The selected wait's parts, in milliseconds by their words."""
    return dict(page.evaluate("selected.parts.map((part) => [part.words, part.ns / 1e6])"))


def test_a_finding_shows_its_cycle_and_both_sides_next_to_each_other(page):
    page.open(scenes.report_of(scenes.contended()))
    left, right = page.all(".finding.error .side")
    assert left.rect["y"] == right.rect["y"]
    assert sorted("Cache::fill" in side.text for side in (left, right)) == [False, True]
    assert {"MainThread", "worker", "cache_mutex", "asks for", "held by"} <= set(page.texts(".cycle text"))
    assert "parse_all" in page.texts("#blame")[0]


@pytest.mark.parametrize(
    ("time", "free", "waiter", "holder", "when"),
    [
        (300 * MS, [1], "serve", "parse_all", "At 250 ms it was here"),
        (650 * MS, [], "Cache::clear", "Cache::fill", "At 500 ms, 100 ms before this wait, it took the lock"),
    ],
)
def test_a_click_on_a_wait_shows_its_holder_and_both_stacks(page, time, free, waiter, holder, when):
    page.open(scenes.report_of(scenes.contended()))
    page.point(1, time).click().perform()
    assert list(parts(page).values()) == [200, *free]
    _, own, other = page.texts("#detail .side")
    assert own.startswith("worker waits for")
    assert waiter in own
    assert other.startswith(f"MainThread held it\n{when}")
    assert holder in other


def test_the_timeline_zooms_around_the_pointer_and_pans(page):
    page.open(scenes.report_of(scenes.contended()))
    assert (page.colour(0, 300 * MS), page.colour(1, 380 * MS)) == ("#0072b2", "#e69f00")
    (canvas,) = page.all("#lanes")
    middle = page.evaluate("toTime(canvas.clientWidth / 2)")
    origin, scrolled = (
        ScrollOrigin.from_element(canvas),
        page.evaluate("canvas.scrollIntoView({block: 'center'}), scrollY"),
    )
    page.point(0, middle).scroll_from_origin(origin, 0, -50).pause(0.5).perform()
    assert page.evaluate("[view.end, scrollY]") == [
        1000 * MS,
        scrolled - 50,
    ]  # alone, the wheel scrolls the page
    page.point(0, middle).key_down(Keys.CONTROL).perform()
    page.point(0, middle).scroll_from_origin(origin, 0, -600).perform()
    page.point(0, middle).key_up(Keys.CONTROL).perform()
    start, end = page.evaluate("[view.start, view.end]")
    assert end - start < 200 * MS
    assert page.evaluate("toTime(canvas.clientWidth / 2)") == pytest.approx(middle, abs=2 * MS)
    page.point(0, middle).click_and_hold().move_by_offset(-200, 0).release().perform()
    assert page.evaluate("view.start") > start
    assert page.evaluate("view.end - view.start") == pytest.approx(end - start)
    page.click("#all")
    assert page.evaluate("[view.start, view.end]") == [0, 1000 * MS]


def test_unwatched_time_and_lost_events_are_told_apart(page):
    page.open(scenes.report_of(scenes.patchy()))
    assert (page.colour(0, 300 * MS), page.colour(0, 500 * MS)) == ("#cde7f7", "#f6f0d8")
    page.point(0, 650 * MS).perform()
    assert "events lost" in page.texts("#hover")[0]


def test_names_stay_text(page):
    page.open(scenes.report_of(scenes.contended(scenes.ODD_NAME, name=scenes.ODD_NAME, host=scenes.ODD_NAME)))
    page.point(1, 300 * MS).click().perform()
    assert page.all("#bold") == []
    assert all("</script><b id=bold>" in page.texts(where)[0] for where in ("h1", "#detail", "#blame"))


def test_a_large_trace_is_simplified_but_keeps_its_long_wait(page, monkeypatch):
    monkeypatch.setattr(timeline_data, "MAX_INTERVALS", 500)
    monkeypatch.setattr(wait_parts, "MAX_EXPLAINING_HOLDS", 50)
    sizes = []
    for turns in (20_000, 40_000):
        page.open(scenes.crowd(2, turns))
        sizes.append(page.path.stat().st_size)
    assert sizes[1] < 1.05 * sizes[0]
    assert any(re.search(r"1,0\d\d longest of 80,001 intervals", notice) for notice in page.texts(".notice"))
    gil_held = page.evaluate(f"measure(data.lanes[0], [])[HOLD_GIL][{500}]")
    assert gil_held == pytest.approx(0.5, abs=0.03)
    page.click("#longest")
    assert "unlucky: waits for rare_mutex, 20 ms" in page.texts("#detail")[0]


def test_a_waits_parts_add_up_even_where_the_page_leaves_holds_out(page, monkeypatch):
    monkeypatch.setattr(timeline_data, "MAX_INTERVALS", 5)
    monkeypatch.setattr(wait_parts, "MAX_EXPLAINING_HOLDS", 10)
    h = History()
    waiter, busy = h.thread("waiter"), h.thread("busy")
    for turn in range(40):
        h.hold(busy, GIL, (100 + 2 * turn) * MS, (101 + 2 * turn) * MS - turn)
    h.sample(50 * MS, busy, h.site("unrelated app.py:1"))
    h.wait(waiter, GIL, 100 * MS, 211 * MS, holder=busy)
    h.hold(waiter, GIL, 211 * MS, 212 * MS)
    page.open(scenes.report_of(h))
    page.press("n")
    assert parts(page) == {
        "busy held it": pytest.approx(10, abs=0.01),
        "Others held it, in holds that this page leaves out": pytest.approx(30, abs=0.01),
        "Nobody held it: a waiter was being woken, or had no CPU": pytest.approx(71, abs=0.01),
    }
    assert "unrelated" not in page.texts("#detail")[0]


def test_where_holds_were_not_watched_it_is_not_said_that_nobody_held_the_lock(page):
    h = History(Level.WAITS)
    h.wait(h.thread("waiter"), GIL, 100 * MS, 200 * MS, holder=h.thread("busy"))
    page.open(scenes.report_of(h))
    page.press("n")
    assert parts(page) == {"Holds of this lock were not watched. busy had it when the wait began": 100}


def test_showing_a_finding_selects_its_own_hold_and_back_and_reload_keep_the_place(page):
    page.open(scenes.report_of(scenes.contended()))
    page.press("n")  # without a click first
    longest = page.evaluate("[keyOf(selected), view.start, view.end]")
    assert "worker: waits for the GIL, 201 ms" in page.texts("#detail")[0]
    page.click(".finding.error [data-finding]")
    start, end = page.evaluate("[view.start, view.end]")
    assert (300 * MS < start < 500 * MS, end > 870 * MS) == (True, True)
    assert "cache_mutex" in page.texts("#detail > p")[0]
    assert "parse_all" not in page.texts("#detail")[0]
    page.browser.back()
    assert page.evaluate("[keyOf(selected), view.start, view.end]") == longest
    page.browser.refresh()
    assert page.evaluate("[keyOf(selected), view.start, view.end]") == longest


def test_a_clicks_result_is_on_a_laptops_screen(page):
    page.open(scenes.crowd(30, 300))
    page.point(3, page.evaluate("data.lanes[3].starts[2] + 1000"), block="end").click().perform()
    lanes, panel = (page.evaluate(f"byId('{id}').getBoundingClientRect()") for id in ("scroller", "detail"))
    assert (lanes["top"] > 0, panel["height"] > 100, panel["bottom"] <= browsers.LAPTOP[1] + 1) == (True,) * 3


def test_tables_sort_open_and_are_searched_and_a_lock_lists_its_waits(page):
    page.open(scenes.report_of(scenes.fleet(30)))
    assert not re.search("--json|--full-stacks|text report", page.texts("body")[0])
    first_cells = "#locks tbody td:first-child"
    assert (len(page.all(first_cells)), "rank 29" in page.texts(first_cells)[0]) == (12, True)
    page.click("#locks .more button", "Show all 30")
    for _ in range(2):
        page.click("#locks th button", "total")
    assert (len(page.all(first_cells)), "rank 0" in page.texts(first_cells)[0]) == (30, True)
    page.click("#locks [data-lock]")
    assert [row.split()[:2] for row in page.texts("#wait-list tbody tr")] == [["100", "ms"]]
    page.press("/", "rank 17 ")
    assert [cell.split()[2:4] for cell in page.texts(first_cells) if "rank 17" in cell] == [["rank", "17"]]
    assert len(page.all(first_cells)) < 5
    assert page.evaluate("rows.length") < 10


def test_a_finding_is_copied_as_text(page):
    page.open(scenes.report_of(scenes.contended()))
    page.evaluate(
        "addEventListener('copy', (event) => (window.copied = event.clipboardData.getData('text')))"
    )
    page.click(".finding.error .copy")
    text = page.evaluate("copied")
    assert re.match(r"error lock-order-inversion-\w+\n.*can deadlock", text)
    assert all(part in text for part in ("\n    evict app.py:35\n", "What to change: "))


@pytest.mark.parametrize("width", [390, 683])
def test_on_a_narrow_screen_no_name_is_broken_and_the_page_fits(page, width):
    page.resize(width, 800)
    page.open(scenes.report_of(scenes.contended("a_worker_with_a_long_name")))
    page.press("n")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    lines = r"""all("td").filter((cell) => /^\S+$/.test(cell.textContent)).map((cell) => {
        const range = new Range();
        range.selectNodeContents(cell.firstChild);
        return new Set([...range.getClientRects()].map((each) => each.top)).size;
    })"""
    assert max(page.evaluate(lines)) == 1


def test_labels_have_rows_of_their_own_and_are_named_with_a_wait(page):
    h = scenes.contended()
    for time, site, depth in (100, h.site(text="load"), 1), (450, 0, 0):
        h.event(Type.LABEL, time * MS, 2, site=site, arg=depth)
    page.open(scenes.report_of(h))
    page.press("n")
    assert "during load" in page.texts("#detail > p")[0]
    assert page.evaluate("rows.filter((row) => row.labels).length") == 1


@pytest.mark.live
def test_a_hang_between_processes_has_its_graph_and_a_flag_where_it_formed(page, tmp_path):
    program = python_for("debian"), CASES / "mp_join_before_get.py"
    recorded = record(tmp_path, *program, flags=("--stop-on", "deadlock", "--grace", 1))
    page.open(recorded.trace._report)
    assert page.texts("body")[0].startswith("The job is hung.")
    assert [len(page.all(f".graph {part}")) for part in (".process", "rect.cause", ".line.cause")] == [
        2,
        3,
        3,
    ]
    page.click("[data-finding]")
    began = page.evaluate("selected.lane.starts[selected.index]")
    assert page.evaluate("data.markers[0].time") == began
    assert recorded.finding("deadlock")["time_ns"] == pytest.approx(began, abs=100 * MS)


@pytest.mark.live
def test_a_dump_has_a_page_without_a_timeline(page, hog):
    page.open(gilscope.dump(hog.pid)._report)
    assert page.all("canvas") == []
    assert all(name in page.texts("#states")[0] for name in ("MainThread", "ticker", "views_hog.py"))


@pytest.mark.live
def test_a_real_page_has_200_lanes_and_draws_a_pygilstate_span(page):
    trace = gilscope.record([python_for("debian"), PROGRAMS / "crowd.py"])
    page.open(trace._report)
    assert page.evaluate("data.lanes.length") == 208
    assert "inside PyGILState_Ensure" in page.texts("#legend")[0]
    assert (
        page.evaluate("Math.max(...measure(data.lanes[207], data.lanes[207].states.keys())[GILSTATE])") > 0.99
    )
