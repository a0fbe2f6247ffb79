// Explains the selected spot, in the panel under the lanes.

const HINT = "Click a wait, or press N for the longest.";

// Returns what a thread was doing at a spot, in words.
function sentence({ lane, index, time }) {
  const process = data.processes[lane.process];
  const inside = (stretches) => stretches.some(([start, end]) => start <= time && time <= end);
  const gaps = ["LOST", "UNSEEN"].filter((gap) => inside(process[gap])).map((gap) => data.looks[gap].label);
  const labels = lane.labels.flat().flatMap((span) => (inside([span]) ? [data.labels[span[2]]] : []));
  let words = data.looks[inside(process.holds) ? "OFF_GIL" : "UNWATCHED"].label;
  if (index >= 0) {
    const from = moment(lane.starts[index], lane.starts[index], lane.ends[index]);
    words = `${activity(lane, index)}, ${duration(lane.lengths[index])} from ${from}`;
  } else if (!inside([[lane.start, lane.end]]) || !inside(process.waits)) words = "not traced";
  else if (lane.averages.length) words = "only averages were kept here";
  return [`${lane.name}: ${words}`, ...labels.slice(-1).map((label) => `during ${label}`), ...gaps].join(" · ");
}

function stackPanel(name, role, { site, caption } = {}) {
  const lines = (data.stacks[site] ?? []).map((id) => {
    const [style, func, where] = data.lines[id];
    return element("li", style, element("b", "", func), " ", element("span", "", where));
  });
  const heading = element("h3", "", name, " ", element("span", "role", role));
  const side = (words, ...more) => element("div", "side", heading, element("p", "faint", words), ...more);
  if (!lines.length) return side("This page has no stack from that time.");
  return side(caption, element("ol", "stack", ...lines));
}

function ownStack({ lane, index }) {
  const [start, end] = [lane.starts[index], lane.ends[index]];
  if (lane.states[index] === HOLD_GIL) return stackBetween(lane, start, end) ?? {};
  const what = lane.states[index] === HOLD_LOCK ? "took the lock" : "was";
  return { site: lane.sites[index], caption: `At ${moment(start, start, end)} it ${what} here:` };
}

function partsPanel(parts, total) {
  const row = (ns, words) =>
    element("li", "", element("b", "", duration(ns)), element("i", "", `${Math.round((100 * ns) / total)}%`), words);
  const list = element("ul", "parts", ...parts.map((part) => row(part.ns, element("span", "", part.words))));
  return element("div", "side", element("h3", "", `The parts of these ${duration(total)}`), list);
}

// Selects a spot, or nothing. `note` takes the place of the hint.
function select(spot, note = HINT) {
  selected = spot && spot.index >= 0 ? { ...spot, parts: partsOf(spot) } : null;
  const shown = [spot ? element("p", "", sentence(spot)) : element("p", "faint", note)];
  if (selected) {
    const { lane, index, parts } = selected;
    const holders = parts.filter((part) => part.thread !== undefined).slice(0, 2);
    const sides = [
      ...(parts.length ? [partsPanel(parts, lane.lengths[index])] : []),
      stackPanel(lane.name, activity(lane, index), ownStack(selected)),
      ...holders.map((part) => stackPanel(data.threads[part.thread], "held it", part)),
    ];
    shown.push(element("div", "sides", ...sides));
  }
  byId("detail").replaceChildren(...shown);
  byId("detail").scrollTop = 0;
  redraw();
}

// Selects a spot as a step that Back can undo, and brings the lanes and the panel into view.
function visit(spot, stretch = null, note = HINT) {
  rememberNow();
  if (stretch) showAround(...stretch);
  if (stretch && spot) scrollToLane(spot.lane);
  select(spot, note);
  rememberAsStep();
  byId("explorer").scrollIntoView({ block: "nearest" });
}

const visitWhole = (spot) => visit(spot, [spot.lane.starts[spot.index], spot.lane.ends[spot.index]]);
