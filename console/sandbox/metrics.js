// CPU and memory over time, from the samples that the gateway keeps.

import { get, path } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { bytes, MIB, now } from "../lib/format.js";
import { poll } from "../lib/live.js";
import { chart } from "../ui/chart.js";
import { card, errorSlot, select } from "../ui/widgets.js";

/** @typedef {import("../lib/types.js").Metric} Metric */

const REFRESH_MS = 5000;

/** @param {import("../pages/sandbox.js").Watched} watched @param {AbortSignal} signal */
export function metricsCard(watched, signal) {
  const cpu = chart("CPU", "cpu", (percent) => `${Math.round(percent)}%`);
  const memory = chart("Memory", "memory", bytes);
  const errors = errorSlot();
  const range = select(
    [["300", "Last 5 minutes"], ["900", "Last 15 minutes"], ["3600", "Last hour"]],
    { "aria-label": "Time range", class: "small", onchange: () => refresh() },
  );

  /** @param {AbortSignal} loadSignal */
  async function load(loadSignal) {
    const { sandboxID, phase, memoryMB, burstMemoryMB } = watched.current;
    const [span, isLive] = [Number(range.value), phase === "running"];
    const start = Math.ceil(now() / 1000) - span;
    /** @type {Metric[]} */
    const samples = await get(path`sandboxes/${sandboxID}/metrics?start=${start}`, loadSignal);
    const end = Math.max(start + span, samples.at(-1)?.timestampUnix ?? 0);
    /** @param {(sample: Metric) => number} valueOf @param {number} top */
    const series = (valueOf, top) => {
      const points = samples.map((sample) => ({ time: sample.timestampUnix, value: valueOf(sample) }));
      return { points: points.filter((point) => point.time >= end - span), top, end, span, isLive };
    };
    const whyBlank = isLive ? "Waiting for the first sample" : `No samples while it is ${phase}`;
    cpu.show(series((sample) => sample.cpuUsedPct, 100), whyBlank);
    memory.show(series((sample) => sample.memUsed, (burstMemoryMB ?? memoryMB ?? 1) * MIB), whyBlank);
  }

  const refresh = poll(signal, REFRESH_MS, load, errors.show);
  watched.onChange(signal, refresh);
  return card("Resources", range, errors.element, h("div", { class: "charts" }, cpu.element, memory.element));
}
