// An area chart of one quantity over time.

import { assign, fill, h, svg } from "../lib/dom.js";
import { clock, duration } from "../lib/format.js";

/** Samples come every 5 s; a longer silence is a freeze, and shows as a gap. */
const GAP_SECONDS = 20;

/** @typedef {{time: number, value: number}} Point Time is in Unix seconds. */
/** @typedef {{points: Point[], top: number, end: number, span: number, isLive: boolean}} Series */

/**
 * @param {string} title
 * @param {string} kind
 * @param {(value: number) => string} format
 */
export function chart(title, kind, format) {
  /** @type {Series} */
  let series = { points: [], top: 1, end: 0, span: 1, isLive: false };
  const reading = h("span", { class: "reading" }, "–");
  const remark = h("span", { class: "muted" });
  const canvas = svg("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img" });
  const [scale, times] = [h("div", { class: "scale" }), h("div", { class: "times" })];
  const cursor = h("div", { class: "cursor", hidden: true });
  const blank = h("p", { class: "blank" });

  /** @param {Point} point */
  const x = (point) => 100 * (1 - (series.end - point.time) / series.span);
  /** @param {Point} point */
  const y = (point) => 100 * (1 - Math.min(Math.max(point.value / series.top, 0), 1));

  function showLatest() {
    const { points, isLive } = series;
    const latest = points.at(-1);
    cursor.hidden = true;
    fill(reading, latest && isLive ? format(latest.value) : "–");
    fill(remark, latest && `peak ${format(Math.max(...points.map((point) => point.value)))}`);
    assign(canvas, { "aria-label": `${title}: ${latest ? `last ${format(latest.value)}, ${remark.textContent}` : "no samples"}` });
  }

  /** @param {PointerEvent} event */
  function showNearest(event) {
    const at = (100 * (event.clientX - plot.getBoundingClientRect().left)) / plot.clientWidth;
    const [nearest] = series.points.toSorted((a, b) => Math.abs(x(a) - at) - Math.abs(x(b) - at));
    if (!nearest) return;
    cursor.hidden = false;
    cursor.style.left = `${x(nearest)}%`;
    fill(reading, format(nearest.value));
    fill(remark, `at ${clock(nearest.time * 1000)}`);
  }

  /** @param {Point[]} run */
  function shapes(run) {
    const line = `M${run.map((point) => `${x(point).toFixed(2)} ${y(point).toFixed(2)}`).join("L")}h0.01`;
    return [svg("path", { class: "area", d: `${line}V100H${x(run[0]).toFixed(2)}z` }), svg("path", { class: "line", d: line })];
  }

  /** @param {Series} latest @param {string} whyBlank */
  function show(latest, whyBlank) {
    series = latest;
    const { points, top, span } = series;
    fill(canvas, svg("path", { class: "grid", d: "M0 0H100M0 50H100M0 100H100" }), runsOf(points).flatMap(shapes));
    fill(scale, (points.length > 0 ? [top, top / 2, 0] : []).map((value) => h("span", {}, format(value))));
    fill(times, h("span", {}, `${duration(span, 1)} ago`), h("span", {}, "now"));
    fill(blank, points.length === 0 && h("span", {}, whyBlank));
    if (cursor.hidden) showLatest();
  }

  const plot = h("div", { class: "plot", onpointermove: showNearest, onpointerleave: showLatest }, canvas, cursor, blank);
  const caption = h("figcaption", {}, h("span", { class: "name" }, title), reading, remark);
  return { element: h("figure", { class: `chart ${kind}` }, caption, scale, plot, times), show };
}

/** @param {Point[]} points */
function runsOf(points) {
  /** @type {Point[][]} */
  const runs = [];
  points.forEach((point, index) => {
    if (index === 0 || point.time - points[index - 1].time > GAP_SECONDS) runs.push([]);
    runs[runs.length - 1].push(point);
  });
  return runs;
}
