// The timeline of the HTML report. Names come from the traced program, so they reach the page only
// through textContent and fillText. timeline_data.py makes `data`, and ../lanes/ defines the terms.
// A spot is a place on a lane: { lane, index, time }, where `index` is that of an interval, or -1.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const [axis, canvas, scroller] = ["axis", "lanes", "scroller"].map(byId);
const NAMES_PX = 200;
const AXIS_PX = 44;
const ROW_PX = data.lanes.length > 40 ? 16 : 28;
const SHORTEST_VIEW_NS = 1000;
const { HOLD_GIL, WAIT_GIL, HOLD_LOCK, WAIT_LOCK, WAIT_OTHER, READY, WORLD_STOPPED, GILSTATE } = data.codes;
const STATE_SLOTS = Math.max(...Object.values(data.codes)) + 1;
const { body: BODY, strip: STRIP } = data;
const TOTAL_NS = data.end - data.origin;
const view = { start: data.origin, end: data.end };
let selected = null;

for (const lane of data.lanes) {
  // Starts are stored as differences, which take fewer digits.
  let [time, latest] = [0, -Infinity];
  lane.starts = lane.starts.map((step) => (time += step));
  lane.ends = lane.starts.map((start, i) => start + lane.lengths[i]);
  lane.latestEnds = lane.ends.map((end) => (latest = Math.max(latest, end)));
  lane.averages = Uint8Array.from(atob(lane.averages), (c) => c.charCodeAt(0));
  lane.name = data.threads[lane.id];
}
const isWait = (state) => state === WAIT_GIL || state === WAIT_LOCK;

// A row is a process's heading or a thread's lane.
const rows = data.lanes.flatMap((lane, index) =>
  index && data.lanes[index - 1].process === lane.process
    ? [{ lane }]
    : [{ heading: data.processes[lane.process].title }, { lane }],
);

let drawnWidth = 0; // reading clientWidth for each interval would be most of a frame's time
const width = () => Math.max(1, drawnWidth - NAMES_PX);
const toX = (time) => NAMES_PX + ((time - view.start) / (view.end - view.start)) * width();
const toTime = (x) => view.start + ((x - NAMES_PX) / width()) * (view.end - view.start);

function unitFor(ns) {
  return [[1e9, "s"], [1e6, "ms"], [1e3, "µs"]].find(([size]) => ns >= size) ?? [1, "ns"];
}

function duration(ns) {
  const [size, unit] = unitFor(ns);
  return `${Number((ns / size).toPrecision(3))} ${unit}`;
}

// Returns a time with enough digits to tell apart two that are `step` apart.
function formatTime(time, step) {
  const [size, unit] = unitFor(Math.max(view.end, time));
  return `${(time / size).toFixed(Math.max(0, Math.ceil(Math.log10(size / step) - 1e-9)))} ${unit}`;
}

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

// Sizes a canvas for the screen, which clears it, and returns its drawing context.
function clearCanvas(target, height) {
  const scale = window.devicePixelRatio;
  target.style.height = `${height}px`;
  target.width = Math.round(target.clientWidth * scale);
  target.height = Math.round(height * scale);
  const pen = target.getContext("2d");
  pen.scale(scale, scale);
  pen.font = "12px system-ui, sans-serif";
  pen.textBaseline = "middle";
  return pen;
}

// Returns the text, with its middle left out if it is wider than `room` pixels.
function fit(pen, text, room) {
  if (pen.measureText(text).width <= room) return text;
  for (let keep = Math.min(text.length, 80) >> 1; keep > 1; keep--) {
    const short = `${text.slice(0, keep)}…${text.slice(-keep)}`;
    if (pen.measureText(short).width <= room) return short;
  }
  return "";
}

// Returns the indexes of a lane's intervals that touch a stretch. They are sorted by start, and may overlap.
function within(lane, start, end) {
  let [low, high] = [0, lane.starts.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (lane.latestEnds[middle] >= start) high = middle;
    else low = middle + 1;
  }
  const found = [];
  for (let i = low; lane.starts[i] <= end; i++) if (lane.ends[i] >= start) found.push(i);
  return found;
}

// Adds to each pixel the share of it that lies between two times.
function spread(pixels, start, end) {
  const scale = pixels.length / (view.end - view.start);
  const left = Math.max(0, (start - view.start) * scale);
  const right = Math.min(pixels.length, (end - view.start) * scale);
  for (let x = Math.floor(left); x < right; x++) pixels[x] += Math.min(right, x + 1) - Math.max(left, x);
}

function cover(stretches) {
  const pixels = new Float32Array(width());
  for (const [start, end] of stretches) spread(pixels, start, end);
  return pixels;
}

// Returns, for each state, the share of each pixel that the lane spent in it.
function measure(lane, visible) {
  const shares = Array.from({ length: STATE_SLOTS }, () => cover([]));
  for (const i of visible) spread(shares[lane.states[i]], lane.starts[i], lane.ends[i]);
  // What was too short to keep is there as averages, of the time that the exact intervals leave free.
  const bins = lane.averages.length / STATE_SLOTS;
  const [origin, step] = [view.start - data.origin, (view.end - view.start) / shares[0].length];
  const binAt = (x) => Math.min(bins - 1, Math.floor(((origin + x * step) / TOTAL_NS) * bins));
  for (let x = 0; bins && x < shares[0].length; x++) {
    const used = BODY.reduce((sum, state) => sum + shares[state][x], 0);
    const [first, last] = [binAt(x), binAt(x + 1)];
    for (let state = 1; state < STATE_SLOTS; state++) {
      let sum = 0;
      for (let bin = first; bin <= last; bin++) sum += lane.averages[state * bins + bin];
      const free = Math.max(0, 1 - (BODY.includes(state) ? used : shares[state][x]));
      shares[state][x] += (free * sum) / 255 / (last - first + 1);
    }
  }
  return shares;
}

// Draws one column of pixels: [colour, share] from the top down. Two states at once share the height.
function drawColumn(pen, x, top, height, layers) {
  const scale = height / Math.max(1, layers.reduce((sum, [, share]) => sum + share, 0));
  for (const [color, share] of layers) {
    if (share < 1e-4) continue;
    pen.fillStyle = color;
    pen.fillRect(NAMES_PX + x, top, 1, share * scale);
    top += share * scale;
  }
}

function drawLane(pen, lane, top) {
  const strip = Math.floor(ROW_PX / 7);
  const body = ROW_PX - strip - 3;
  const visible = within(lane, view.start, view.end);
  const shares = measure(lane, visible);
  const process = data.processes[lane.process];
  const [alive, waits, holds] = [[[lane.start, lane.end]], process.waits, process.holds].map(cover);
  for (let x = 0; x < alive.length; x++) {
    const layer = (state) => [data.states[state].color, Math.min(1, shares[state][x])];
    const layers = BODY.map(layer);
    const seen = Math.min(alive[x], waits[x]);
    const rest = Math.max(0, layers.reduce((left, [, share]) => left - share, seen));
    const unwatched = Math.min(rest, Math.max(0, seen - holds[x]));
    layers.splice(-1, 0, [data.looks.UNWATCHED.color, unwatched], [data.looks.OFF_GIL.color, rest - unwatched]);
    drawColumn(pen, x, top + 1, body, layers);
    drawColumn(pen, x, top + 1 + body, strip, STRIP.map(layer));
  }
  let written = 0;
  for (const i of visible) {
    const left = Math.max(NAMES_PX, toX(lane.starts[i]));
    const room = Math.min(NAMES_PX + alive.length, toX(lane.ends[i])) - left;
    const look = data.states[lane.states[i]];
    if (!isWait(lane.states[i]) && lane.states[i] !== WAIT_OTHER) continue;
    if (room > 90 && left >= written) {
      pen.fillStyle = look.text_color;
      pen.fillText(fit(pen, activity(lane, i), room - 8), left + 4, top + (ROW_PX > 20 ? 9 : 7));
      written = left + room;
    } else if (room < 1 && lane.lengths[i] >= data.longWaitNs) {
      pen.fillStyle = look.color;
      pen.fillRect(Math.floor(left), top + 1, 1, Math.max(2, room * body));
    }
  }
  pen.fillStyle = "#1d2430";
  pen.fillText(fit(pen, lane.name, NAMES_PX - 20), 12, top + ROW_PX / 2);
}

function drawGap(pen, gapType, [start, end], top) {
  const left = Math.max(NAMES_PX, toX(start));
  const right = Math.min(NAMES_PX + width(), toX(end));
  if (right < left) return;
  const size = Math.max(1, right - left);
  pen.save();
  pen.beginPath();
  pen.rect(left, top, size, ROW_PX);
  pen.clip();
  pen.fillStyle = pen.strokeStyle = data.looks[gapType].color;
  pen.globalAlpha = size < 6 ? 0.6 : 0.12;
  pen.fill();
  pen.globalAlpha = 0.6;
  pen.beginPath();
  for (const slope of gapType === "LOST" ? [-1, 1] : [-1]) {
    for (let x = left - (left % 10) - ROW_PX; x < right + ROW_PX; x += 10) {
      pen.moveTo(x, top);
      pen.lineTo(x + slope * ROW_PX, top + ROW_PX);
    }
  }
  pen.stroke();
  pen.restore();
}

function drawAxis() {
  const pen = clearCanvas(axis, AXIS_PX);
  const rough = ((view.end - view.start) * 110) / width();
  const step = [1, 2, 5, 10].map((m) => m * 10 ** Math.floor(Math.log10(rough))).find((s) => s >= rough);
  pen.fillStyle = "#5d6878";
  for (let time = Math.ceil(view.start / step) * step; time <= view.end; time += step) {
    pen.fillRect(toX(time), AXIS_PX - 18, 1, 18);
    pen.fillText(formatTime(time, step), toX(time) + 4, AXIS_PX - 9);
  }
  const taken = [];
  for (const marker of data.markers) {
    const x = toX(marker.time);
    if (marker.time < view.start || marker.time > view.end) continue;
    const size = pen.measureText(marker.label).width + 10;
    const left = Math.min(x, axis.clientWidth - size);
    if (taken.some(([from, to]) => left < to && left + size > from)) continue;
    pen.fillStyle = marker.color;
    pen.fillRect(left, 2, size, 18);
    pen.fillStyle = "#fff";
    pen.fillText(marker.label, left + 5, 12);
    taken.push([left, left + size]);
  }
}

// Outlines the selected interval, and the same stretch on the lanes of its holders.
function drawSelection(pen, lane, top) {
  const [start, end] = [selected.lane.starts[selected.index], selected.lane.ends[selected.index]];
  const own = selected.lane === lane;
  if (end < view.start || start > view.end) return;
  if (!own && !selected.holders.some((holder) => holder.thread === lane.id)) return;
  const left = Math.max(NAMES_PX, toX(start));
  pen.save();
  pen.strokeStyle = "#000";
  pen.lineWidth = 2;
  pen.setLineDash(own ? [] : [4, 3]);
  pen.strokeRect(left, top + 1, Math.min(canvas.clientWidth, toX(end)) - left, ROW_PX - 3);
  pen.restore();
}

function draw() {
  const full = rows.length * ROW_PX;
  const height = Math.min(full, Math.floor(window.innerHeight * 0.6));
  byId("extent").style.height = `${full}px`;
  const pen = clearCanvas(canvas, height);
  drawnWidth = canvas.clientWidth;
  drawAxis();
  rows.forEach(({ heading, lane }, index) => {
    const top = index * ROW_PX - scroller.scrollTop;
    if (top < -ROW_PX || top > height) return;
    if (!lane) {
      pen.fillStyle = "#5d6878";
      pen.fillText(heading, 0, top + ROW_PX / 2 + 2);
      return;
    }
    drawLane(pen, lane, top);
    for (const gapType of ["LOST", "UNSEEN"]) {
      for (const gap of data.processes[lane.process][gapType]) drawGap(pen, gapType, gap, top);
    }
    for (const marker of data.markers) {
      if (!marker.processes.includes(lane.process) || marker.time < view.start || marker.time > view.end) continue;
      pen.fillStyle = marker.color;
      const size = marker.threads.includes(lane.id) ? 3 : 1;
      pen.fillRect(Math.min(toX(marker.time), canvas.clientWidth - size), top, size, ROW_PX);
    }
    if (selected) drawSelection(pen, lane, top);
  });
  byId("range").textContent = `${duration(view.end - view.start)} of ${duration(TOTAL_NS)}`;
}

let pending = false;
function redraw() {
  if (pending) return;
  pending = true;
  requestAnimationFrame(() => {
    pending = false;
    draw();
  });
}

function show(start, end) {
  const length = Math.min(TOTAL_NS, Math.max(SHORTEST_VIEW_NS, end - start));
  view.start = Math.max(data.origin, Math.min(data.end - length, start));
  view.end = view.start + length;
  redraw();
}

function zoom(factor, around = (view.start + view.end) / 2) {
  const limited = Math.max(factor, SHORTEST_VIEW_NS / (view.end - view.start));
  show(around - (around - view.start) * limited, around + (view.end - around) * limited);
}

function pan(share) {
  const shift = (view.end - view.start) * share;
  show(view.start + shift, view.end + shift);
}

function activity(lane, index) {
  const [state, lock] = [lane.states[index], data.locks[lane.locks[index]]];
  const bySite = state === WORLD_STOPPED || state === WAIT_OTHER;
  if (bySite) return data.activities[lane.sites[index]] ?? data.states[state].label;
  if (state === HOLD_LOCK && lock) return `holds ${lock}`;
  return state === WAIT_LOCK && lock ? `waits for ${lock}` : data.states[state].label;
}

// Returns those who held the lock during a wait, the longest first, each with a stack and its caption.
function holdersOf({ lane, index }) {
  if (!isWait(lane.states[index])) return [];
  const [start, end, lock] = [lane.starts[index], lane.ends[index], lane.locks[index]];
  const holders = [];
  for (const other of data.lanes.filter((other) => other.process === lane.process)) {
    const overlap = (i) => Math.min(end, other.ends[i]) - Math.max(start, other.starts[i]);
    const holds = within(other, start, end)
      .filter((i) => other.locks[i] === lock && [HOLD_GIL, HOLD_LOCK].includes(other.states[i]) && overlap(i))
      .sort((a, b) => overlap(b) - overlap(a));
    if (!holds.length) continue;
    const ns = holds.reduce((sum, i) => sum + overlap(i), 0);
    const role = `held it for ${other.averages.length ? "at least " : ""}${duration(ns)} of this wait`;
    const basis = other.states[holds[0]] === HOLD_GIL ? "Seen during this hold:" : "It took the lock here:";
    holders.push({ thread: other.id, ns, role, basis, site: other.sites[holds[0]] });
  }
  const first = lane.holders[index];
  if (first >= 0 && !holders.some((holder) => holder.thread === first)) {
    holders.push({ thread: first, ns: 0, role: "held it when this wait began", site: 0 });
  }
  for (const holder of holders.filter((holder) => !holder.site)) {
    const [site, during] = data.usualStacks[[lock, lane.id, holder.thread]] ?? [0];
    const basis = `This hold has no stack. Over the whole trace, it mostly ${during ? "was" : "took the lock"} here:`;
    Object.assign(holder, { site, basis });
  }
  return holders.sort((a, b) => b.ns - a.ns);
}

function spotAt(event) {
  const y = event.offsetY + scroller.scrollTop;
  const lane = rows[Math.floor(y / ROW_PX)]?.lane;
  if (!lane || event.offsetX < NAMES_PX) return null;
  // Of all that is under the pointer a wait wins, or low in the lane a lock's hold; then the longest.
  const favoured = y % ROW_PX > ROW_PX * 0.78 ? (state) => STRIP.includes(state) : isWait;
  const tier = (state) => (favoured(state) ? 2 : BODY.includes(state) ? 1 : 0);
  const [index = -1] = within(lane, toTime(event.offsetX - 1.5), toTime(event.offsetX + 1.5)).sort(
    (a, b) => tier(lane.states[b]) - tier(lane.states[a]) || lane.lengths[b] - lane.lengths[a],
  );
  return { lane, index, time: toTime(event.offsetX) };
}

// Returns what a thread was doing at a spot, in words.
function sentence({ lane, index, time }) {
  const process = data.processes[lane.process];
  const inside = (stretches) => stretches.some(([start, end]) => start <= time && time <= end);
  const gaps = ["LOST", "UNSEEN"].filter((gapType) => inside(process[gapType])).map((gapType) => data.looks[gapType].label);
  let words = data.looks[inside(process.holds) ? "OFF_GIL" : "UNWATCHED"].label;
  if (index >= 0) {
    const from = formatTime(lane.starts[index], Math.max(1, lane.lengths[index] / 10));
    words = `${activity(lane, index)}, ${duration(lane.lengths[index])} from ${from}`;
  } else if (!inside([[lane.start, lane.end]]) || !inside(process.waits)) words = "not traced";
  else if (lane.averages.length) words = "only averages were kept here";
  return [`${lane.name}: ${words}`, ...gaps].join(" · ");
}

function stackPanel(name, role, site, basis) {
  const lines = (data.stacks[site] ?? []).map((id) => {
    const [style, func, where] = data.lines[id];
    return element("li", style, element("b", "", func), " ", element("span", "", where));
  });
  const heading = element("h3", "", name, " ", element("span", "role", role));
  if (!lines.length) return element("div", "side", heading, element("p", "faint", "No stack was kept."));
  return element("div", "side", heading, element("p", "faint", basis), element("ol", "stack", ...lines));
}

function select(spot) {
  selected = spot && spot.index >= 0 ? { ...spot, holders: holdersOf(spot) } : null;
  const parts = spot ? [element("p", "", sentence(spot))] : [];
  if (selected) {
    const { lane, index, holders } = selected;
    const wait = isWait(lane.states[index]);
    const basis = { [HOLD_GIL]: "Seen during this hold:", [HOLD_LOCK]: "It took the lock here:" };
    const sides = [
      stackPanel(lane.name, activity(lane, index), lane.sites[index], basis[lane.states[index]] ?? "It was here:"),
      ...holders.slice(0, 2).map((h) => stackPanel(data.threads[h.thread], h.role, h.site, h.basis)),
    ];
    if (wait && !holders.length) sides.push(element("p", "side faint", "No holder was seen during this wait."));
    parts.push(element("div", "sides", ...sides));
    const others = holders.slice(2).map((holder) => `${data.threads[holder.thread]} ${holder.role}`);
    if (others.length) parts.push(element("p", "faint", `${others.join("; ")}.`));
  }
  byId("detail").replaceChildren(...parts);
  redraw();
}

function reveal(lane) {
  scroller.scrollTop = (rows.findIndex((row) => row.lane === lane) - 3) * ROW_PX;
  byId("timeline").scrollIntoView();
}

const longest = data.lanes
  .flatMap((lane) => lane.states.flatMap((state, index) => (isWait(state) ? [{ lane, index }] : [])))
  .sort((a, b) => b.lane.lengths[b.index] - a.lane.lengths[a.index]);
let visited = 0;
byId("longest").disabled = !longest.length;
byId("longest").onclick = () => {
  const spot = longest[visited++ % longest.length];
  const [start, length] = [spot.lane.starts[spot.index], spot.lane.lengths[spot.index]];
  show(start - length, start + 2 * length);
  select(spot);
  reveal(spot.lane);
};
byId("in").onclick = () => zoom(0.5);
byId("out").onclick = () => zoom(2);
byId("all").onclick = () => show(data.origin, data.end);
for (const button of document.querySelectorAll("[data-time]")) {
  button.onclick = () => {
    const time = Number(button.dataset.time);
    show(time - TOTAL_NS / 20, time + TOTAL_NS / 20);
    reveal(data.lanes.find((lane) => lane.id === Number(button.dataset.thread)) ?? data.lanes[0]);
  };
}

let drag = null;
canvas.onpointerdown = (event) => {
  drag = { x: event.clientX, moved: false };
  canvas.setPointerCapture(event.pointerId);
};
canvas.onpointermove = (event) => {
  if (drag && (drag.moved || Math.abs(event.clientX - drag.x) > 3)) {
    pan((drag.x - event.clientX) / width());
    drag = { x: event.clientX, moved: true };
    return;
  }
  const spot = spotAt(event);
  byId("hover").textContent = spot ? sentence(spot) : "";
};
canvas.onpointerup = (event) => {
  if (drag && !drag.moved) select(spotAt(event));
  drag = null;
};
canvas.onpointercancel = () => (drag = null);
canvas.addEventListener(
  "wheel",
  (event) => {
    if (event.offsetX < NAMES_PX) return; // over the names, the wheel scrolls
    event.preventDefault();
    if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) pan(event.deltaX / width());
    else zoom(Math.exp(event.deltaY / 300), toTime(event.offsetX));
  },
  { passive: false },
);
canvas.onkeydown = (event) => {
  const keys = { w: () => zoom(0.7), s: () => zoom(1 / 0.7), a: () => pan(-0.15), d: () => pan(0.15) };
  if (!event.ctrlKey && !event.metaKey) keys[event.key]?.();
};
const processes = Object.values(data.processes);
const occurs = (state) => data.lanes.some((lane) => lane.states.includes(state));
const absent = new Set([
  ...["LOST", "UNSEEN"].filter((gapType) => !processes.some((p) => p[gapType].length)).map((gapType) => data.looks[gapType]),
  ...[WORLD_STOPPED, WAIT_OTHER, READY].map((state) => (occurs(state) ? null : data.states[state])),
  data.lanes.some((lane) => lane.states.includes(GILSTATE) || lane.averages) ? null : data.states[GILSTATE],
]);
for (const look of [...Object.values(data.states), ...Object.values(data.looks)]) {
  if (absent.has(look)) continue;
  const swatch = element("i", "");
  const stripes = (angle) => `repeating-linear-gradient(${angle}deg, ${look.color} 0 1px, transparent 1px 4px)`;
  const hatches = new Map([[data.looks.LOST, [45, -45]], [data.looks.UNSEEN, [-45]]]).get(look);
  swatch.style.background = hatches?.map(stripes).join() ?? look.color;
  byId("legend").append(element("span", "", swatch, look.label));
}
scroller.onscroll = window.onresize = redraw;
draw();
