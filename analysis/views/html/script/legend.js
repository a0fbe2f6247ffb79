// Fills in the legend, with only the looks that occur.

const processes = Object.values(data.processes);
const occurs = (state) => data.lanes.some((lane) => lane.states.includes(state));
const absent = new Set([
  ...["LOST", "UNSEEN"].map((gap) => (processes.some((process) => process[gap].length) ? null : data.looks[gap])),
  ...[WORLD_STOPPED, WAIT_OTHER, READY].map((state) => (occurs(state) ? null : data.states[state])),
  data.labels.length ? null : data.looks.LABEL,
  data.lanes.some((lane) => lane.states.includes(GILSTATE) || lane.averages.length) ? null : data.states[GILSTATE],
]);
for (const look of [...Object.values(data.states), ...Object.values(data.looks)]) {
  if (absent.has(look)) continue;
  const swatch = element("i", "");
  const stripes = (angle) => `repeating-linear-gradient(${angle}deg, ${look.color} 0 1px, transparent 1px 4px)`;
  const hatches = new Map([[data.looks.LOST, [45, -45]], [data.looks.UNSEEN, [-45]]]).get(look);
  swatch.style.background = hatches?.map(stripes).join() ?? look.color;
  byId("legend").append(element("span", "", swatch, look.label));
}
