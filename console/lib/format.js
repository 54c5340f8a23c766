// Quantities and times as people read them.

const SIZES = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
/** @type {[string, number][]} */
const SPANS = [["d", 86400], ["h", 3600], ["min", 60], ["s", 1]];
export const MIB = 1024 * 1024;

/** How far the gateway's clock is ahead of this browser's, in milliseconds. */
let skew = 0;

/** @param {string | null} header A reply's `Date`, which is too coarse to show a small difference. */
export function noteGatewayTime(header) {
  const difference = Date.parse(header ?? "") - Date.now();
  if (!Number.isNaN(difference)) skew = Math.abs(difference) > 5000 ? difference : 0;
}

/** By the gateway's clock. */
export function now() {
  return Date.now() + skew;
}

/** @param {number} count */
export function bytes(count) {
  const power = Math.min(Math.floor(Math.log2(Math.max(count, 1)) / 10), SIZES.length - 1);
  const scaled = count / 1024 ** power;
  return `${Number(scaled.toFixed(scaled < 10 ? 1 : 0))} ${SIZES[power]}`;
}

/** In up to so many units, rounded down. @param {number} seconds @returns {string} */
export function duration(seconds, units = 2) {
  const index = SPANS.findIndex(([, span]) => seconds >= span || span === 1);
  const [[unit, length], next] = [SPANS[index], SPANS[index + 1]];
  const rest = units > 1 && next && seconds % length >= next[1] ? ` ${duration(seconds % length, units - 1)}` : "";
  return `${Math.floor(seconds / length)} ${unit}${rest}`;
}

/** @param {string} time */
export function relative(time) {
  const seconds = (now() - Date.parse(time)) / 1000;
  if (seconds < -1) return `in ${duration(-seconds, seconds > -3600 ? 1 : 2)}`;
  return seconds < 60 ? "just now" : `${duration(seconds, 1)} ago`;
}

/** The time of day, with the date unless that is today. @param {string | number} time */
export function clock(time) {
  const date = new Date(time);
  const ofDay = date.toLocaleTimeString([], { hourCycle: "h23" });
  if (date.toDateString() === new Date(now()).toDateString()) return ofDay;
  return `${date.toLocaleDateString([], { month: "short", day: "numeric" })} ${ofDay}`;
}

/** @param {number} count @param {string} noun */
export function counted(count, noun, plural = `${noun}s`) {
  return `${count.toLocaleString()} ${count === 1 ? noun : plural}`;
}

/** @param {unknown} error */
export function reasonOf(error) {
  return error instanceof Error ? error.message : String(error);
}
