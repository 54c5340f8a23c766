// Keeping a view current while someone can see it.

const STALE_MS = 10_000;

/**
 * Ends when `signal` does, or with `abort()`.
 * @param {AbortSignal} signal
 */
export function within(signal) {
  const inner = new AbortController();
  if (signal.aborted) inner.abort();
  signal.addEventListener("abort", () => inner.abort(), { signal: inner.signal });
  return inner;
}

/**
 * Runs `work` whenever the browser's tab is shown, and aborts it when the tab is hidden: a browser
 * has only six connections to a host for all its tabs.
 * @param {AbortSignal} signal
 * @param {(signal: AbortSignal) => unknown} work
 */
export function whileVisible(signal, work) {
  /** @type {AbortController | undefined} */
  let shown;
  const follow = () => {
    shown?.abort();
    if (document.hidden) return;
    shown = within(signal);
    work(shown.signal);
  };
  document.addEventListener("visibilitychange", follow, { signal });
  follow();
}

/** Resolves early if `signal` ends. @param {number} milliseconds @param {AbortSignal} signal */
export function pause(milliseconds, signal) {
  const waiting = within(signal);
  return new Promise((resolve) => {
    const timer = setTimeout(() => waiting.abort(), waiting.signal.aborted ? 0 : milliseconds);
    if (waiting.signal.aborted) resolve(undefined);
    waiting.signal.addEventListener("abort", () => resolve(clearTimeout(timer)));
  });
}

/**
 * Calls `load` now and then every so often, one call at a time. Returns a function that loads at once.
 * @param {AbortSignal} signal
 * @param {number} milliseconds
 * @param {(signal: AbortSignal) => Promise<unknown>} load
 * @param {(error: unknown) => void} onError Gets `null` after each success.
 */
export function poll(signal, milliseconds, load, onError) {
  let restart = () => {};
  whileVisible(signal, async (shown) => {
    while (!shown.aborted) {
      const round = within(shown);
      restart = () => round.abort();
      const stale = setTimeout(onError, STALE_MS, new Error("The gateway is slow to answer, so this may be out of date."));
      const error = await load(round.signal).then(() => null, (failure) => failure);
      clearTimeout(stale);
      if (!round.signal.aborted) onError(error);
      await pause(milliseconds, round.signal);
      round.abort();
    }
  });
  return () => restart();
}
