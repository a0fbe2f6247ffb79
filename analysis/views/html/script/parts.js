// Divides a wait for a lock into parts that add up to it, and finds what each holder did meanwhile.
// A part has `ns` and `words`. A holder's also has its `thread`, and may have a stack's `site` and `caption`.

const MAX_NAMED_HOLDERS = 6;
const overlapOf = (lane, i, start, end) => Math.min(end, lane.ends[i]) - Math.max(start, lane.starts[i]);
const moment = (time, start, end) => formatTime(time, Math.max(1, (end - start) / 100), end);

// Returns a stack that a thread had between two times, with a caption that says when, or null.
function stackBetween(lane, start, end) {
  const [sleep] = within(lane, start, end)
    .filter((i) => (isWaitInWork(lane.states[i]) || lane.states[i] === IDLE) && data.stacks[lane.sites[i]]?.length)
    .sort((a, b) => overlapOf(lane, b, start, end) - overlapOf(lane, a, start, end));
  if (sleep !== undefined && 2 * overlapOf(lane, sleep, start, end) >= end - start) {
    const since = moment(lane.starts[sleep], start, end);
    return { site: lane.sites[sleep], caption: `From ${since} on, it ${activity(lane, sleep)} here:` };
  }
  const samples = lane.sampleTimes.flatMap((time, i) => (start <= time && time <= end ? [i] : []));
  const bySite = Map.groupBy(
    samples.filter((i) => data.stacks[lane.sampleSites[i]]),
    (i) => lane.sampleSites[i],
  );
  const [own] = [...bySite.values()].sort((a, b) => b.length - a.length);
  if (!own) return null;
  const total = [...bySite.values()].reduce((sum, each) => sum + each.length, 0);
  const share = total > 1 ? `, as in ${own.length} of the ${total} samples that this page has from that time` : "";
  const when = moment(lane.sampleTimes[own[0]], start, end);
  return { site: lane.sampleSites[own[0]], caption: `At ${when} it was here${share}:` };
}

// Returns a stack for a hold, from its part between two times, or else from where the lock was taken.
function stackOfHold(lane, index, start, end) {
  const during = stackBetween(lane, Math.max(start, lane.starts[index]), Math.min(end, lane.ends[index]));
  if (during || lane.states[index] === HOLD_GIL) return during;
  const early = start - lane.starts[index];
  const when = `${moment(lane.starts[index], start, end)}${early > 0 ? `, ${duration(early)} before this wait,` : ""}`;
  return { site: lane.sites[index], caption: `At ${when} it took the lock here. It may have moved on since:` };
}

function holdersOf(lane, index) {
  const [start, end, lock] = [lane.starts[index], lane.ends[index], lane.locks[index]];
  const holders = data.lanes.flatMap((other) => {
    if (other.process !== lane.process) return [];
    const overlap = (i) => overlapOf(other, i, start, end);
    const holdsIt = (i) => other.locks[i] === lock && isHold(other.states[i]) && overlap(i) > 0;
    const holds = within(other, start, end).filter(holdsIt);
    if (!holds.length) return [];
    const [longest] = holds.toSorted((a, b) => overlap(b) - overlap(a));
    const ns = holds.reduce((sum, i) => sum + overlap(i), 0);
    return [{ thread: other.id, ns, words: `${other.name} held it`, ...stackOfHold(other, longest, start, end) }];
  });
  return holders.sort((a, b) => b.ns - a.ns);
}

function partsOf({ lane, index }) {
  if (!isWait(lane.states[index])) return [];
  const [held, free] = lane.parts[index] ?? [0, 0];
  const holders = holdersOf(lane, index);
  const known = holders.reduce((sum, holder) => sum + holder.ns, 0);
  // Readers hold a lock together, and so share the time.
  for (const holder of known > held ? holders : []) holder.ns *= held / known;
  const unnamed = holders.splice(MAX_NAMED_HOLDERS);
  const more = unnamed.length === 1 ? "One more thread" : `${unnamed.length} more threads`;
  const first = lane.holders[index];
  const unwatched = { ns: lane.lengths[index] - held - free, words: "Holds of this lock were not watched" };
  if (first >= 0 && !holders.some((holder) => holder.thread === first)) {
    const stack = laneOf(first) && stackBetween(laneOf(first), lane.starts[index], lane.ends[index]);
    Object.assign(unwatched, { thread: first, ...stack });
    unwatched.words += `. ${data.threads[first]} had it when the wait began`;
  }
  return [
    ...holders,
    { ns: unnamed.reduce((sum, holder) => sum + holder.ns, 0), words: `${more} held it` },
    { ns: held - known, words: "Others held it, in holds that this page leaves out" },
    { ns: free, words: "Nobody held it: a waiter was being woken, or had no CPU" },
    unwatched,
  ].filter((part) => part.ns >= 1);
}
