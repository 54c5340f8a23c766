// Follows the decision log, folding repeats into one entry.

import { batchesOf, path, request } from "../lib/api.js";
import { pause, whileVisible } from "../lib/live.js";

/** @typedef {import("../lib/types.js").Decision} Decision */
/** @typedef {{key: string, latest: Decision, count: number}} Entry */

const HISTORY = 1000;
const MAX_ENTRIES = 1000;
const RETRY_MS = 2000;

/**
 * @param {AbortSignal} signal
 * @param {{sandbox?: string, denied: boolean}} query
 * @param {() => void} onChange
 */
export function follow(signal, { sandbox, denied }, onChange) {
  const feed = {
    /** Oldest first. @type {Map<string, Entry>} */
    entries: new Map(),
    /** @type {"connecting" | "live" | "lost"} */
    state: "connecting",
    /** @type {unknown} */
    error: null,
    missed: 0,
  };

  /** @param {Decision} decision */
  function add(decision) {
    const key = JSON.stringify([decision.sandbox, decision.layer, decision.target, decision.verdict, decision.rule]);
    // Traffic that lasts is recorded once as open, and again when it ends.
    const count = (feed.entries.get(key)?.count ?? 0) + Number(decision.outcome !== "open");
    feed.entries.delete(key);
    feed.entries.set(key, { key, latest: decision, count });
    if (feed.entries.size > MAX_ENTRIES) feed.entries.delete(feed.entries.keys().next().value ?? "");
  }

  /** @param {AbortSignal} shown */
  async function read(shown) {
    const route = `log?follow=true&limit=${HISTORY}&denied=${denied}${sandbox ? path`&sandbox=${sandbox}` : ""}`;
    const response = await request("GET", route, { signal: shown });
    feed.entries.clear();
    Object.assign(feed, { state: "live", error: null, missed: 0 });
    onChange();
    // A broken stream is no news: the next attempt says what is wrong.
    try {
      for await (const batch of batchesOf(response)) {
        for (const line of batch) {
          if ("missed" in line) feed.missed += line.missed;
          else add(line);
        }
        onChange();
      }
    } catch {
      return;
    }
  }

  whileVisible(signal, async (shown) => {
    while (!shown.aborted) {
      const error = await read(shown).catch((failure) => failure);
      if (shown.aborted) return;
      Object.assign(feed, { state: "lost", error });
      onChange();
      await pause(RETRY_MS, shown);
    }
  });
  return feed;
}
