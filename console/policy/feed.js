// The decisions that match a filter, with repeats folded: the log's counts, and then what comes.

import { batchesOf, get, request, withQuery } from "../lib/api.js";
import { pause, whileVisible, within } from "../lib/live.js";

/** @typedef {import("../lib/types.js").Decision} Decision */
/** @typedef {{key: string, latest: Decision, count: number, bytesUp: number, bytesDown: number}} Entry */
/** @typedef {{sandbox?: string, host?: string, text?: string, denied: boolean, withinMs?: string}} Filter */

export const MAX_ENTRIES = 200;
const RETRY_MS = 2000;

/** @param {Decision} decision */
function keyOf({ sandbox, layer, target, verdict, rule }) {
  return JSON.stringify([sandbox, layer, target, verdict, rule]);
}

/** @param {AbortSignal} signal @param {Filter} filter @param {() => void} onChange */
export function follow(signal, filter, onChange) {
  const feed = {
    /** Oldest first. @type {Map<string, Entry>} */
    entries: new Map(),
    /** @type {"connecting" | "live" | "lost"} */
    state: "connecting",
    /** @type {unknown} */
    error: null,
    missed: 0,
    /** Whether older entries are left out. One of those that repeats is then counted from there. */
    isCut: false,
    isExact: true,
  };

  /** @param {Decision} decision */
  function add(decision) {
    const key = keyOf(decision);
    const { count = 0, bytesUp = 0, bytesDown = 0 } = feed.entries.get(key) ?? {};
    feed.entries.delete(key);
    // Traffic that lasts is recorded once as open, and again when it ends.
    const ended = Number(decision.outcome !== "open");
    feed.entries.set(key, { key, latest: decision, count: count + ended, bytesUp: bytesUp + decision.bytes_up, bytesDown: bytesDown + decision.bytes_down });
    if (feed.entries.size <= MAX_ENTRIES) return;
    feed.entries.delete(feed.entries.keys().next().value ?? "");
    feed.isCut = true;
  }

  /** @param {AbortSignal} shown */
  async function read(shown) {
    // Followed first, so that nothing falls between the counts and the stream.
    const response = await request("GET", withQuery("log", { ...filter, follow: true, limit: 0 }), { signal: shown });
    /** @type {import("../lib/types.js").Tallies} */
    const { groups, total, exact, until } = await get(withQuery("log/targets", { ...filter, limit: MAX_ENTRIES }), shown);
    feed.entries = new Map(groups.toReversed().map((group) => [keyOf(group.latest), { ...group, key: keyOf(group.latest) }]));
    Object.assign(feed, { state: "live", error: null, missed: 0, isCut: total > groups.length, isExact: exact });
    onChange();
    // A broken stream is no news: the next attempt says what is wrong.
    try {
      for await (const batch of batchesOf(response)) {
        for (const line of batch) {
          if ("missed" in line) feed.missed += line.missed;
          else if (exactly(line.time) >= exactly(until)) add(line);
        }
        onChange();
      }
    } catch {
      return;
    }
  }

  whileVisible(signal, async (shown) => {
    while (!shown.aborted) {
      const attempt = within(shown);
      const error = await read(attempt.signal).catch((failure) => failure);
      attempt.abort();
      if (shown.aborted) return;
      Object.assign(feed, { state: "lost", error });
      onChange();
      await pause(RETRY_MS, shown);
    }
  });
  return feed;
}

/** A time in UTC as text that sorts by its nanoseconds, which a `Date` drops. @param {string} time */
function exactly(time) {
  return time.slice(0, 19) + time.slice(20, -1).padEnd(9, "0");
}
