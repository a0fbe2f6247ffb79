// Unpacks what timeline_data.py has put into the page.
// A spot is a place on a lane: { lane, index, time }, where `index` is that of an interval, or -1.

const data = JSON.parse(byId("data").textContent);
const { HOLD_GIL, WAIT_GIL, HOLD_LOCK, WAIT_LOCK, WAIT_OTHER, IDLE, READY, WORLD_STOPPED, GILSTATE } = data.codes;
const STATE_SLOTS = Math.max(...Object.values(data.codes)) + 1;
const { body: BODY, strip: STRIP } = data;
const TOTAL_NS = data.end - data.origin;

// Times are stored as differences, which take fewer digits.
function addUp(steps) {
  let time = 0;
  return steps.map((step) => (time += step));
}

for (const lane of data.lanes) {
  let latest = -Infinity;
  lane.starts = addUp(lane.starts);
  lane.ends = lane.starts.map((start, i) => start + lane.lengths[i]);
  lane.latestEnds = lane.ends.map((end) => (latest = Math.max(latest, end)));
  lane.sampleTimes = addUp(lane.sampleTimes);
  lane.averages = Uint8Array.from(atob(lane.averages), (c) => c.charCodeAt(0));
  lane.name = data.threads[lane.id];
}

const laneOf = (thread) => data.lanes.find((lane) => lane.id === thread);
const isWait = (state) => state === WAIT_GIL || state === WAIT_LOCK;
const isWaitInWork = (state) => isWait(state) || state === WAIT_OTHER;
const isHold = (state) => state === HOLD_GIL || state === HOLD_LOCK;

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

// Returns the spot of the interval that a key from `keyOf` stands for, or null.
function spotOf([thread, start, state, lock]) {
  const lane = laneOf(thread);
  const matches = (i) => lane.starts[i] === start && lane.states[i] === state && lane.locks[i] === lock;
  const index = lane && within(lane, start, start).find(matches);
  return index === undefined ? null : { lane, index, time: start };
}

const keyOf = ({ lane, index }) => [lane.id, lane.starts[index], lane.states[index], lane.locks[index]];

// Returns what a thread did in an interval, to follow its name.
function activity(lane, index) {
  const [state, lock] = [lane.states[index], data.locks[lane.locks[index]]];
  const bySite = state === WORLD_STOPPED || state === WAIT_OTHER;
  if (bySite) return data.activities[lane.sites[index]] ?? data.states[state].label;
  if (state === HOLD_LOCK && lock) return `holds ${lock}`;
  return state === WAIT_LOCK && lock ? `waits for ${lock}` : data.states[state].label;
}
