// Line icons on a grid of 24.

import { svg } from "../lib/dom.js";

const PATHS = {
  box: "M12 3l8 4.5v9L12 21l-8-4.5v-9zM4 7.5l8 4.5 8-4.5M12 12v9",
  network: "M3 8h16M15 4l4 4-4 4M21 16H5M9 12l-4 4 4 4",
  shield: "M12 3l8 3v6c0 4.5-3.5 7.5-8 9-4.5-1.5-8-4.5-8-9V6z",
  gauge: "M5 19a9 9 0 1 1 14 0M12 14l4-5",
  servers: "M4 4h16v7H4zM4 13h16v7H4zM8 7.5v.01M8 16.5v.01",
  terminal: "M5 7l5 5-5 5M13 18h6",
  pause: "M9 5v14M15 5v14",
  play: "M7 5l12 7-12 7z",
  camera: "M4 8h4l2-3h4l2 3h4v11H4zM12 10.5a2.75 2.75 0 1 0 .01 0",
  fork: "M6 4v3a4 4 0 0 0 4 4h4a4 4 0 0 0 4-4V4M12 11v9",
  undo: "M9 4L4 9l5 5M4 9h10a5.5 5.5 0 0 1 0 11h-3",
  trash: "M4 7h16M9 7V4h6v3M6 7l1 13h10l1-13",
  plus: "M12 5v14M5 12h14",
  open: "M14 4h6v6M20 4l-9 9M18 14v6H4V6h6",
  link: "M9 15l6-6M11 6l1-1a4.95 4.95 0 0 1 7 7l-1 1M13 18l-1 1a4.95 4.95 0 0 1-7-7l1-1",
  check: "M5 13l4.5 4.5L19 7",
  cross: "M6 6l12 12M18 6L6 18",
  warning: "M12 4l9.5 16h-19zM12 10v4M12 17v.01",
  info: "M12 3a9 9 0 1 0 .01 0M12 11v5M12 8v.01",
  lock: "M5 11h14v9H5zM8 11V8a4 4 0 0 1 8 0v3",
  contrast: "M12 3a9 9 0 1 0 .01 0M12 3v18M12 8h5M12 12h6M12 16h5",
  key: "M8 11a4 4 0 1 0 .01 0M11 12l8-8M16 7l3 3",
  list: "M9 6h11M9 12h11M9 18h11M4 6v.01M4 12v.01M4 18v.01",
  layers: "M12 4l9 5-9 5-9-5zM3 14l9 5 9-5",
  disk: "M4 6c0-4 16-4 16 0v12c0 4-16 4-16 0zM4 6c0 4 16 4 16 0M4 12c0 4 16 4 16 0",
  globe: "M12 3a9 9 0 1 0 .01 0M3 12h18M12 3c-4 5-4 13 0 18M12 3c4 5 4 13 0 18",
  leave: "M10 4H5v16h5M10 12h10M16 8l4 4-4 4",
};

/** @typedef {keyof typeof PATHS} Icon */

/** @param {Icon} name */
export function icon(name) {
  return svg("svg", { class: "icon", viewBox: "0 0 24 24", "aria-hidden": "true" }, svg("path", { d: PATHS[name] }));
}
