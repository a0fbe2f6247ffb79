// Draws the axis, the lanes and the selection. ../../lanes/ defines the terms.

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

// Draws one column of pixels: [colour, share] from the top down. Two states at once share the height.
function drawColumn(pen, x, top, height, layers) {
  const scale = height / Math.max(1, layers.reduce((sum, [, share]) => sum + share, 0));
  for (const [color, share] of layers) {
    if (share < 1e-4) continue;
    pen.fillStyle = color;
    pen.fillRect(namesPx + x, top, 1, share * scale);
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
    const left = Math.max(namesPx, toX(lane.starts[i]));
    const room = Math.min(namesPx + alive.length, toX(lane.ends[i])) - left;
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
  pen.fillText(fit(pen, lane.name, namesPx - 20), 12, top + ROW_PX / 2);
}

function drawGap(pen, gapType, [start, end], top) {
  const left = Math.max(namesPx, toX(start));
  const right = Math.min(namesPx + width(), toX(end));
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

function drawLabels(pen, { lane, depth }, top) {
  for (const [start, end, name] of lane.labels[depth]) {
    const [left, right] = [Math.max(namesPx, toX(start)), Math.min(drawnWidth, toX(end))];
    if (right < left) continue;
    pen.fillStyle = data.looks.LABEL.color;
    pen.fillRect(left, top + ROW_PX - 16, Math.max(1, right - left - 1), 15);
    pen.fillStyle = "#1d2430";
    if (right - left > 24) pen.fillText(fit(pen, data.labels[name], right - left - 8), left + 4, top + ROW_PX - 8);
  }
}

// Outlines the selected interval, and the same stretch on the lanes of its holders.
function drawSelection(pen, lane, top) {
  const [start, end] = [selected.lane.starts[selected.index], selected.lane.ends[selected.index]];
  const own = selected.lane === lane;
  if (end < view.start || start > view.end) return;
  if (!own && !selected.parts.some((part) => part.thread === lane.id)) return;
  const left = Math.max(namesPx, toX(start));
  pen.save();
  pen.strokeStyle = "#000";
  pen.lineWidth = 2;
  pen.setLineDash(own ? [] : [4, 3]);
  pen.strokeRect(left, top + 1, Math.max(2, Math.min(drawnWidth, toX(end)) - left), ROW_PX - 3);
  pen.restore();
}

function draw() {
  const full = rows.length * ROW_PX;
  const height = Math.min(full, Math.floor(window.innerHeight * 0.38));
  byId("extent").style.height = `${full}px`;
  const pen = clearCanvas(canvas, height);
  drawnWidth = canvas.clientWidth;
  namesPx = Math.min(200, Math.round(drawnWidth * 0.28));
  drawAxis();
  rows.forEach(({ heading, lane, labels }, index) => {
    const top = index * ROW_PX - scroller.scrollTop;
    if (top < -ROW_PX || top > height) return;
    if (labels) return drawLabels(pen, labels, top);
    if (!lane) {
      pen.fillStyle = "#5d6878";
      pen.fillText(fit(pen, heading, drawnWidth), 0, top + ROW_PX / 2 + 2);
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
