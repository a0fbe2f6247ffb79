import io
import subprocess
import sys
import warnings

import numpy as np
import pytest
from gilscope.analysis.model import INTERVAL, State
from gilscope.analysis.views import plot
from gilscope.analysis.views.lanes import legend
from gilscope.analysis.views.lanes.bins import Bins, LongestIntervals
from gilscope.analysis.views.lanes.choice import MAX_LANES, MAX_PLOTTED_PROCESSES
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from gilscope import GilscopeError
from tests.analysis.history import MS, History, S
from tests.views import scenes
from tests.views.reading import rgb, words

spans = st.lists(st.tuples(st.integers(-20, 120), st.integers(0, 60)), max_size=20)


def colours_at(figure, time):
    """The colours down the column of the lanes at `time`."""
    axes = figure.axes[0]
    image, (start, end) = axes.images[0].get_array(), axes.get_xlim()
    return {tuple(pixel) for pixel in image[:, int((time - start) / (end - start) * image.shape[1])].tolist()}


@given(spans, st.sampled_from([1, 4, 25, 100]))
@settings(derandomize=True, deadline=None)
def test_bins_agree_with_counting_every_nanosecond(intervals, count):
    bins, covered = Bins(1, count, 0, 100), np.zeros(100)
    for start, length in intervals:
        bins.add([0], [start], [start + length])
        covered[max(start, 0) : max(start + length, 0)] += 1
    assert bins.shares()[0] == pytest.approx(covered.reshape(count, -1).mean(axis=1), abs=1e-8)


@given(st.lists(spans, max_size=5))
@settings(derandomize=True, deadline=None)
def test_the_longest_intervals_are_kept_across_batches(batches):
    longest = LongestIntervals(7)
    for batch in batches:
        longest.add(np.array([(start, start + length, 0, 0, 0, 0, 1) for start, length in batch], INTERVAL))
    kept = longest.intervals()
    expected = sorted((length for batch in batches for _, length in batch), reverse=True)[:7]
    assert (kept["end"] - kept["start"]).tolist() == expected


def test_each_state_is_painted_when_it_happened():
    figure = plot.figure(scenes.report_of(scenes.contended()))
    colours = {rgb(look): state for state, look in legend.STATES.items()}

    def states(time):
        return {colours[colour] for colour in colours_at(figure, time) if colour in colours}

    assert states(20 * MS) == {State.HOLD_GIL}
    assert states(300 * MS) == {State.HOLD_GIL, State.WAIT_GIL, State.IDLE}
    assert states(650 * MS) == {State.HOLD_LOCK, State.WAIT_LOCK, State.IDLE}
    assert states(940 * MS) == set()
    assert {"MainThread", "worker", "finalization", "1 lock-order-inversion", "idle"} <= set(words(figure))


def test_unwatched_time_and_lost_events_do_not_look_like_quiet_time():
    figure = plot.figure(scenes.report_of(scenes.patchy()))
    assert rgb(legend.OFF_GIL) in colours_at(figure, 300 * MS)
    assert rgb(legend.UNWATCHED) in colours_at(figure, 500 * MS)
    assert rgb(legend.OFF_GIL) not in colours_at(figure, 500 * MS)
    (gap,) = figure.axes[0].patches
    assert (gap.get_x(), gap.get_width()) == pytest.approx((600 * MS, 100 * MS), abs=MS)
    assert "events lost" in words(figure)
    utilization = figure.axes[1].patches[0].get_data().values
    assert np.nanmax(utilization) == pytest.approx(1)
    assert np.isnan(utilization[len(utilization) // 2 :]).all()
    tops, edges, _ = next(patch for patch in figure.axes[2].patches if patch.get_hatch()).get_data()
    hatched = edges[:-1][~np.isnan(tops)]
    assert (hatched[0], hatched[-1]) == pytest.approx((600 * MS, 700 * MS), abs=10 * MS)


def test_a_pause_of_the_world_is_labelled_with_its_cause():
    said = words(plot.figure(scenes.report_of(scenes.paused())))
    assert any("80.0 ms, stops the world: gc_collect_main, from tidy (app.py:8)" in line for line in said)


def test_a_long_wait_far_narrower_than_a_pixel_still_shows():
    h = History()
    h.wait(h.thread("unlucky"), h.lock("rare_mutex"), 1801 * S, 1801 * S + 20 * MS)
    figure = plot.figure(scenes.report_of(h, end=3600 * S))
    assert rgb(legend.STATES[State.WAIT_LOCK]) in colours_at(figure, 1801 * S + 10 * MS)
    assert "longest: waits for rare_mutex, 20.0 ms" in words(figure)


def test_too_many_threads_keep_the_busiest_and_say_so():
    said = words(plot.figure(scenes.crowd(MAX_LANES + 10, 3000)))
    assert "unlucky" in said
    assert any(f"Only the {MAX_LANES} busiest are shown" in line for line in said)


def test_too_many_processes_keep_the_busiest_and_the_charts_count_them_all():
    figure = plot.figure(scenes.report_of(scenes.fleet(200)))
    said = words(figure)
    assert {word for word in said if word.startswith("worker-")} == {
        f"worker-{number}" for number in range(200 - MAX_PLOTTED_PROCESSES, 200)
    }
    assert any(f"from the {MAX_PLOTTED_PROCESSES} of 200 processes" in line for line in said)
    assert "200 lock waits" in said
    assert figure.bbox.height < 2000
    highest, mean = (patch.get_data().values for patch in figure.axes[1].patches)
    assert (highest[10], mean[10]) == pytest.approx((1, 0.5))
    assert figure.axes[2].patches[-1].get_data().values.max() == pytest.approx(200)


def test_the_tiles_of_a_tall_timeline_leave_out_no_row():
    axes = plot.figure(scenes.crowd(200, 1000)).axes[0]
    bottoms, tops = zip(*(image.get_extent()[2:] for image in axes.images), strict=True)
    assert len(tops) > 1
    assert (0, *bottoms) == (*tops, axes.get_ylim()[0])
    assert [len(image.get_array()) for image in axes.images] == list(np.subtract(bottoms, tops))


@pytest.mark.full
def test_the_largest_plot_stays_under_400_mb(tmp_path):
    trace = scenes.write_trace(scenes.fleet(200, threads=11), tmp_path / "run.gilscope")
    # VmHWM, since getrusage would count the memory of this process too.
    program = """
import sys
from gilscope.cli import main
for suffix in ("png", "svg", "pdf"):
    assert main(["plot", sys.argv[1], "-o", f"{sys.argv[1]}.{suffix}"]) == 0
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    peak_kib = int(subprocess.check_output([sys.executable, "-c", program, trace]))
    assert peak_kib * 1024 < 400e6


def test_ranks_on_two_hosts_are_labelled():
    report = scenes.report_of(*(scenes.contended(host=f"node{rank}", rank=rank) for rank in (0, 1)))
    said = "\n".join(words(plot.figure(report)))
    assert all(name in said for name in ("rank 0", "rank 1", "node0", "node1"))


def test_many_finalizations_do_not_crowd_out_a_finding():
    report = scenes.report_of(*(scenes.contended(rank=rank) for rank in range(5)))
    said = words(plot.figure(report))
    assert (said.count("finalization"), said.count("1 lock-order-inversion")) == (1, 1)


def test_a_range_and_a_thread_narrow_the_plot():
    figure = plot.figure(scenes.report_of(scenes.contended()), 0.5, 0.9, ["work*"])
    assert figure.axes[0].get_xlim() == (500 * MS, 900 * MS)
    assert "worker" in words(figure)
    assert not {"MainThread", "waits for the GIL"} & set(words(figure))


@pytest.mark.parametrize(("suffix", "start"), [("png", b"\x89PNG"), ("svg", b"<?xml"), ("PDF", b"%PDF")])
def test_odd_names_are_drawn_as_text_without_a_warning(tmp_path, suffix, start):
    path = tmp_path / f"plot.{suffix}"
    path.write_text("an earlier plot")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        plot.save(scenes.report_of(scenes.contended(scenes.ODD_NAME, name=scenes.ODD_NAME)), path)
    assert path.read_bytes().startswith(start)


def test_a_name_is_drawn_in_a_font_that_has_it_and_else_escaped():
    name = "\N{HIRAGANA LETTER NO}-\U0003134b"  # matplotlib's STIX has the first; the second is unassigned
    figure = plot.figure(scenes.report_of(scenes.contended(name)))
    (label,) = (text for text in figure.texts if text.get_text() == name[:2] + "\\U0003134b")
    assert len(label.get_fontfamily()) == 2
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # a missing glyph is a warning
        label.get_window_extent()


def test_a_notebook_can_show_the_figure():
    figure = plot.figure(scenes.report_of(scenes.contended()))
    assert figure.canvas.manager is None  # pyplot doesn't know of it
    assert Image.open(io.BytesIO(figure._repr_png_())).width == figure.bbox.width


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("plot.gif", {}, r"\.png, \.svg or \.pdf"),
        ("plot.png", {"start": 2}, "runs from 0 s to 1 s"),
        ("plot.png", {"start": 0.5, "end": 0.5}, "no time from 0.5 s to 0.5 s"),
        ("plot.png", {"end": float("nan")}, "no time from"),
        ("plot.png", {"threads": ["wroker"]}, "MainThread, worker and logger"),
        ("missing/plot.png", {}, "Make its folder"),
    ],
)
def test_a_bad_request_gets_a_clear_error_and_no_file(tmp_path, name, options, message):
    with pytest.raises(GilscopeError, match=message):
        plot.save(scenes.report_of(scenes.contended()), tmp_path / name, **options)
    assert not list(tmp_path.iterdir())


def test_a_dump_has_no_timeline_to_plot():
    h = History(level=None)
    h.thread("MainThread")
    with pytest.raises(GilscopeError, match="no timeline"):
        plot.figure(scenes.report_of(h))
