// The list of waits under the timeline, which the search and the choice of a lock narrow.

const LIST_PAGE_ROWS = 12;
// A wait's own function is the last of its stack's lines that is marked, or else the last of Python.
function placeOf(site) {
  const lines = (data.stacks[site] ?? []).map((id) => data.lines[id]);
  const line = lines.findLast(([style]) => style.includes("marked")) ?? lines.findLast(([style]) => style === "python");
  return line ? `${line[1]} (${line[2]})` : "";
}

const allWaits = data.lanes
  .flatMap((lane) => lane.starts.map((time, index) => ({ lane, index, time })))
  .filter(({ lane, index }) => isWaitInWork(lane.states[index]))
  .sort((a, b) => b.lane.lengths[b.index] - a.lane.lengths[a.index]);
const places = new Map();
const WAIT_COLUMNS = [
  ({ lane, index }) => lane.lengths[index],
  ({ time }) => time,
  ({ lane }) => lane.name,
  ({ lane, index }) => activity(lane, index).replace("waits for ", ""),
  ({ lane, index }) => {
    if (!places.has(lane.sites[index])) places.set(lane.sites[index], placeOf(lane.sites[index]));
    return places.get(lane.sites[index]);
  },
  ({ lane, index }) => data.threads[lane.holders[index]] ?? "",
];
let [listed, listedRows] = [allWaits, LIST_PAGE_ROWS];

function showList() {
  const rowOf = (spot) => {
    const [length, time, ...words] = WAIT_COLUMNS.map((column) => column(spot));
    const numbers = [button(duration(length), null), formatTime(time, 1e6, data.end)];
    const cells = numbers.map((text) => element("td", "number", text));
    const row = element("tr", "", ...cells, ...words.map((text) => element("td", "", text)));
    return Object.assign(row, { onclick: () => visitWhole(spot) });
  };
  byId("wait-list").tBodies[0].replaceChildren(...listed.slice(0, listedRows).map(rowOf));
  const total = listed.length.toLocaleString("en");
  byId("wait-count").textContent = `${Math.min(listedRows, listed.length)} of ${total} waits`;
  byId("more-waits").hidden = listed.length <= listedRows;
}

function filterList() {
  const lock = byId("lock").value;
  const deliberate = new Set(data.deliberate);
  const isChosen = ({ lane, index }) =>
    lock ? lock === "all" || lane.locks[index] === Number(lock) : !deliberate.has(lane.sites[index]);
  const wordsOf = (spot) => WAIT_COLUMNS.slice(2).map((column) => column(spot));
  const matches = (spot) => !byId("search").value || matchesSearch(wordsOf(spot).join(" "));
  listed = allWaits.filter((spot) => isChosen(spot) && matches(spot));
  listedRows = LIST_PAGE_ROWS;
  showList();
}

// Selects the wait that is `step` further down the list than the selected one, or else the list's first.
function stepThroughList(step) {
  const at = listed.findIndex(({ lane, index }) => lane === selected?.lane && index === selected.index);
  if (listed.length) visitWhole(listed.at(at < 0 ? 0 : (at + step) % listed.length));
}

// Selects the selected thread's next or previous wait.
function stepThroughLane(step) {
  if (!selected) return stepThroughList(0);
  const { lane } = selected;
  for (let index = selected.index + step; index in lane.states; index += step) {
    if (isWaitInWork(lane.states[index])) return visitWhole({ lane, index, time: lane.starts[index] });
  }
}

makeSortable(byId("wait-list"), (column, sign) => {
  const value = WAIT_COLUMNS[column];
  allWaits.sort((a, b) => sign * (value(a) > value(b) ? 1 : value(a) < value(b) ? -1 : 0));
  filterList();
});
const lockWaits = allWaits.filter(({ lane, index }) => isWait(lane.states[index]));
const waitedLocks = new Set(lockWaits.map(({ lane, index }) => lane.locks[index]));
for (const lock of waitedLocks) {
  if (lock in data.locks) byId("lock").append(new Option(data.locks[lock], lock));
}
byId("lock").onchange = () => {
  filterList();
  rememberSoon();
};
byId("more-waits").onclick = () => {
  listedRows *= 4;
  showList();
};
byId("longest").disabled = !allWaits.length;
// The rows of a table come and go, so this listens above them.
document.addEventListener("click", ({ target }) => {
  if (!target.matches("[data-lock]")) return;
  const { lock } = target.dataset;
  if (!waitedLocks.has(Number(lock))) return target.replaceWith("Its waits are too short for this page.");
  byId("lock").value = lock;
  byId("lock").onchange();
  byId("wait-heading").scrollIntoView();
});
