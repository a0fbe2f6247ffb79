// Works out the share of each pixel that a lane spent in each state.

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
