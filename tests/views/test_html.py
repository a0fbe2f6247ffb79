import os
import shutil

import pytest
from gilscope.analysis.views.exports import export
from gilscope.analysis.views.html import timeline_data
from selenium import webdriver
from selenium.webdriver.common.actions.wheel_input import ScrollOrigin

import gilscope
from tests.analysis.history import MS
from tests.live.harness import PROGRAMS
from tests.pythons import python_for
from tests.views import scenes

FLAGS = """headless disable-gpu disable-quic no-first-run disable-background-networking
    disable-component-update disable-sync"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("needs chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    for flag in [
        *FLAGS.split(),
        "window-size=1400,1000",
        f"user-data-dir={tmp_path_factory.mktemp('profile')}",
    ]:
        options.add_argument(f"--{flag}")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # Chromium won't start as root without it
    options.set_capability("goog:loggingPrefs", {"browser": "WARNING"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


class Page:
    def __init__(self, browser, path):
        self.browser, self.path = browser, path

    def open(self, report):
        export(report, "html", self.path)
        self.browser.get(self.path.as_uri())

    def all(self, selector):
        return self.browser.find_elements("css selector", selector)

    def texts(self, selector):
        return [element.text for element in self.all(selector)]

    def evaluate(self, expression):
        """Once the next frame has been drawn."""
        return self.browser.execute_async_script(f"requestAnimationFrame(() => arguments[0]({expression}))")

    def place(self, lane, time):
        row = f"rows.findIndex((row) => row.lane === data.lanes[{lane}])"
        return self.evaluate(f"[toX({time}), ({row} + 0.4) * ROW_PX - scroller.scrollTop]")

    def point(self, lane, time):
        (canvas,) = self.all("#lanes")
        self.evaluate("canvas.scrollIntoView({block: 'center'})")
        (x, y), size = self.place(lane, time), canvas.size
        chain = webdriver.ActionChains(self.browser, duration=0)
        return chain.move_to_element_with_offset(canvas, x - size["width"] / 2, y - size["height"] / 2)

    def colour(self, lane, time):
        x, y = self.place(lane, time)
        return (
            "#"
            + bytes(
                self.evaluate(f"[...canvas.getContext('2d').getImageData({x}, {y}, 1, 1).data]")[:3]
            ).hex()
        )


@pytest.fixture
def page(browser, tmp_path):
    yield Page(browser, tmp_path / "report.html")
    # A script's error shows here, and so does any request, which the page's policy refuses.
    assert [
        entry for entry in browser.get_log("browser") if "willReadFrequently" not in entry["message"]
    ] == []


def test_a_finding_shows_its_cycle_and_both_sides_next_to_each_other(page):
    page.open(scenes.report_of(scenes.contended()))
    left, right = page.all(".finding.error .side")
    assert left.rect["y"] == right.rect["y"]
    assert sorted("Cache::fill" in side.text for side in (left, right)) == [False, True]
    assert {"MainThread", "worker", "cache_mutex", "asks for", "held by"} <= set(page.texts(".cycle text"))
    assert "parse_all" in page.texts("#blame")[0]


@pytest.mark.parametrize(
    ("time", "held", "waiter", "holder"),
    [(300 * MS, "200 ms", "serve", "parse_all"), (650 * MS, "200 ms", "Cache::clear", "Cache::fill")],
)
def test_a_click_on_a_wait_shows_its_holder_and_both_stacks(page, time, held, waiter, holder):
    page.open(scenes.report_of(scenes.contended()))
    page.point(1, time).click().perform()
    own, other = page.texts("#detail .side")
    assert own.startswith("worker waits for")
    assert waiter in own
    assert other.startswith(f"MainThread held it for {held}")
    assert holder in other


def test_the_timeline_zooms_around_the_pointer_and_pans(page):
    page.open(scenes.report_of(scenes.contended()))
    assert (page.colour(0, 300 * MS), page.colour(1, 380 * MS)) == ("#0072b2", "#e69f00")
    (canvas,) = page.all("#lanes")
    middle = page.evaluate("toTime(canvas.clientWidth / 2)")
    page.point(0, middle).scroll_from_origin(ScrollOrigin.from_element(canvas), 0, -600).perform()
    start, end = page.evaluate("[view.start, view.end]")
    assert end - start < 200 * MS
    assert page.evaluate("toTime(canvas.clientWidth / 2)") == pytest.approx(middle, abs=2 * MS)
    page.point(0, middle).click_and_hold().move_by_offset(-200, 0).release().perform()
    assert page.evaluate("view.start") > start
    assert page.evaluate("view.end - view.start") == pytest.approx(end - start)
    page.all("#all")[0].click()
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
    sizes = []
    for turns in (20_000, 40_000):
        page.open(scenes.crowd(2, turns))
        sizes.append(page.path.stat().st_size)
    assert sizes[1] < 1.05 * sizes[0]
    assert any("1,000 longest of 80,001 intervals" in notice for notice in page.texts(".notice"))
    gil_held = page.evaluate(f"measure(data.lanes[0], [])[HOLD_GIL][{500}]")
    assert gil_held == pytest.approx(0.5, abs=0.03)
    page.all("#longest")[0].click()
    assert "unlucky: waits for rare_mutex, 20 ms" in page.texts("#detail")[0]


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
