// The timeline's buttons, pointer and keys. This file comes last, and starts it.

function spotAt(event) {
  const y = event.offsetY + scroller.scrollTop;
  const row = rows[Math.floor(y / ROW_PX)];
  const lane = row?.lane ?? row?.labels?.lane;
  if (!lane || event.offsetX < namesPx) return null;
  // Of all that is under the pointer a wait wins, or low in the lane a lock's hold; then the longest.
  const favoured = y % ROW_PX > ROW_PX * 0.78 ? (state) => STRIP.includes(state) : isWait;
  const tier = (state) => (favoured(state) ? 2 : BODY.includes(state) ? 1 : 0);
  const [index = -1] = within(lane, toTime(event.offsetX - 1.5), toTime(event.offsetX + 1.5)).sort(
    (a, b) => tier(lane.states[b]) - tier(lane.states[a]) || lane.lengths[b] - lane.lengths[a],
  );
  return { lane, index, time: toTime(event.offsetX) };
}

byId("longest").onclick = () => stepThroughList(1);
byId("in").onclick = () => zoom(0.5);
byId("out").onclick = () => zoom(2);
byId("all").onclick = () => show(data.origin, data.end);
for (const shower of all("[data-finding]")) {
  const { start, end, time, spot } = data.findings[shower.dataset.finding];
  const note = `The finding is from ${formatTime(time, 1e6, time)}. No hold or wait stands for it.`;
  shower.onclick = () => visit(spot && spotOf(spot), [start, end], note);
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
  if (drag && !drag.moved) visit(spotAt(event));
  drag = null;
};
canvas.onpointercancel = () => (drag = null);

// The wheel alone is left to scroll the page. A pinch on a touchpad comes as the wheel with Ctrl.
function onWheel(event) {
  if (event.ctrlKey || event.metaKey) zoom(Math.exp(event.deltaY / 300), toTime(Math.max(namesPx, event.offsetX)));
  else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) pan(event.deltaX / width());
  else return;
  event.preventDefault();
}
canvas.addEventListener("wheel", onWheel, { passive: false });

const KEYS = new Map([
  ["w", () => zoom(0.7)],
  ["s", () => zoom(1 / 0.7)],
  ["a", () => pan(-0.15)],
  ["d", () => pan(0.15)],
  ["n", () => stepThroughList(1)],
  ["p", () => stepThroughList(-1)],
  ["k", () => stepThroughLane(1)],
  ["j", () => stepThroughLane(-1)],
  ["escape", () => selected && visit(null)],
]);
document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input, select")) return;
  KEYS.get(event.key.toLowerCase())?.();
});

onSearch.push(chooseRows, filterList, redraw, rememberSoon);
scroller.onscroll = window.onresize = redraw;
window.onpopstate = restore;
restore();
if (selected) byId("explorer").scrollIntoView({ block: "nearest" });
