// Which stretch of time and which rows the timeline shows.

const [axis, canvas, scroller] = ["axis", "lanes", "scroller"].map(byId);
const AXIS_PX = 44;
const ROW_PX = data.lanes.length > 40 ? 16 : 28;
const SHORTEST_VIEW_NS = 1000;
const view = { start: data.origin, end: data.end };
let selected = null; // a spot, with the `parts` of its wait
let rows = []; // Each is a process's heading, a thread's lane, or one depth of that thread's labels.

// The search narrows the lanes only if it names some, since it may be for a lock or a function.
function chooseRows() {
  const named = data.lanes.filter((lane) => matchesSearch(`${lane.name} ${data.processes[lane.process].title}`));
  const lanes = named.length ? named : data.lanes;
  rows = lanes.flatMap((lane, index) => [
    ...(lanes[index - 1]?.process === lane.process ? [] : [{ heading: data.processes[lane.process].title }]),
    ...lane.labels.map((_, depth) => ({ labels: { lane, depth } })),
    { lane },
  ]);
}

// Reading clientWidth for each interval would be most of a frame's time.
let [drawnWidth, namesPx] = [0, 0];
const width = () => Math.max(1, drawnWidth - namesPx);
const toX = (time) => namesPx + ((time - view.start) / (view.end - view.start)) * width();
const toTime = (x) => view.start + ((x - namesPx) / width()) * (view.end - view.start);

// Returns a time with enough digits to tell apart two that are `step` apart.
function formatTime(time, step, latest = view.end) {
  const [size, unit] = unitFor(Math.max(latest, time));
  return `${(time / size).toFixed(Math.max(0, Math.ceil(Math.log10(size / step) - 1e-9)))} ${unit}`;
}

function show(start, end) {
  const length = Math.min(TOTAL_NS, Math.max(SHORTEST_VIEW_NS, end - start));
  view.start = Math.max(data.origin, Math.min(data.end - length, start));
  view.end = view.start + length;
  redraw();
  rememberSoon();
}

// Shows a stretch with some room on both sides.
function showAround(start, end) {
  const margin = end > start ? (end - start) / 3 : TOTAL_NS / 50;
  show(start - margin, end + margin);
}

function zoom(factor, around = (view.start + view.end) / 2) {
  const limited = Math.max(factor, SHORTEST_VIEW_NS / (view.end - view.start));
  show(around - (around - view.start) * limited, around + (view.end - around) * limited);
}

function pan(share) {
  const shift = (view.end - view.start) * share;
  show(view.start + shift, view.end + shift);
}

function scrollToLane(lane) {
  scroller.scrollTop = (rows.findIndex((row) => row.lane === lane) - 3) * ROW_PX;
}
