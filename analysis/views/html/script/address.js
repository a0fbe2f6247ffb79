// Keeps the view, the selection and the search in the page's address, for Back, a reload and a link.

let rememberTimer = 0;

function address() {
  const state = new URLSearchParams();
  if (view.end - view.start < TOTAL_NS) state.set("view", [view.start, view.end].map(Math.round).join("_"));
  if (selected) state.set("at", keyOf(selected).join("_"));
  for (const id of ["search", "lock"]) if (byId(id).value) state.set(id, byId(id).value);
  return `#${state}`;
}

const hasChanged = () => address() !== (location.hash || "#");

function rememberNow() {
  clearTimeout(rememberTimer);
  if (hasChanged()) history.replaceState(null, "", address());
}

// Browsers limit how often the address may change.
function rememberSoon() {
  clearTimeout(rememberTimer);
  rememberTimer = setTimeout(rememberNow, 200);
}

function rememberAsStep() {
  clearTimeout(rememberTimer);
  if (hasChanged()) history.pushState(null, "", address());
}

function restore() {
  const state = new URLSearchParams(location.hash.slice(1));
  const numbers = (name) => (state.get(name) ?? "").split("_").map(Number);
  for (const id of ["search", "lock"]) byId(id).value = state.get(id) ?? "";
  applySearch();
  const [start, end] = numbers("view");
  show(...(start < end ? [start, end] : [data.origin, data.end]));
  select(spotOf(numbers("at")));
  draw();
  if (selected) scrollToLane(selected.lane);
}
