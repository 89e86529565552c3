// Line icons on a grid of 16.

import { h } from "./dom.js";

const RING = "M8 1.75a6.25 6.25 0 1 0 0 12.5a6.25 6.25 0 1 0 0-12.5";
const PATHS = {
  check: `${RING}M5.3 8.2l1.9 1.9l3.5-3.9`,
  cross: "M5.4 1.75h5.2l3.65 3.65v5.2l-3.65 3.65H5.4L1.75 10.6V5.4zM6 6l4 4M10 6l-4 4",
  warning: "M8 2l6.5 11.5h-13zM8 6.6v3M8 11.5v.1",
  half: `${RING}M8 2v12M10 4.5v7M12 6v4`,
  dashed:
    "M6.4 2a6.2 6.2 0 0 1 3.2 0M12.4 3.6a6.2 6.2 0 0 1 1.6 2.8M14 9.6a6.2 6.2 0 0 1-1.6 2.8M9.6 14a6.2 6.2 0 0 1-3.2 0M3.6 12.4a6.2 6.2 0 0 1-1.6-2.8M2 6.4a6.2 6.2 0 0 1 1.6-2.8",
  question: `${RING}M6.3 6.4a1.75 1.75 0 1 1 2.4 1.6c-.5.2-.7.6-.7 1M8 11.2v.1`,
  repeat: "M2.5 7.5v-1a2.5 2.5 0 0 1 2.5-2.5h8.5l-2-2M13.5 8.5v1a2.5 2.5 0 0 1-2.5 2.5H2.5l2 2",
  spinner: "M8 1.75a6.25 6.25 0 1 1-6.25 6.25",
  clock: `${RING}M8 4.8V8l2.2 1.4`,
  ban: `${RING}M3.7 3.7l8.6 8.6`,
  upload: "M8 11V2.5M4.5 6L8 2.5L11.5 6M2.5 13.5h11",
  download: "M8 2.5V11M4.5 7.5L8 11L11.5 7.5M2.5 13.5h11",
  play: "M4.5 2.8v10.4l8.5-5.2z",
  pause: "M5.5 3v10M10.5 3v10",
  stop: "M4 4h8v8H4z",
  refresh: "M13.5 8a5.5 5.5 0 1 1-1.8-4.1L13.5 5.6M13.5 2.3v3.3h-3.3",
  search: "M7 2.5a4.5 4.5 0 1 0 0 9a4.5 4.5 0 1 0 0-9M10.4 10.4l3.3 3.3",
  close: "M4 4l8 8M12 4l-8 8",
  plus: "M8 3.5v9M3.5 8h9",
  minus: "M3.5 8h9",
  fit: "M2.5 6V2.5H6M10 2.5h3.5V6M13.5 10v3.5H10M6 13.5H2.5V10",
  left: "M10 3.5L5.5 8l4.5 4.5",
  right: "M6 3.5L10.5 8L6 12.5",
  down: "M3.5 6L8 10.5L12.5 6",
  lineage: "M1.5 6.5h3v3h-3zM11.5 2h3v3h-3zM11.5 11h3v3h-3zM4.5 8H8M11.5 3.5H8v9h3.5",
  shield: "M8 1.8l5 1.8v4.2c0 3-2 5.2-5 6.4c-3-1.2-5-3.4-5-6.4V3.6z",
  lock: "M3.5 7h9v6.5h-9zM5.5 7V5a2.5 2.5 0 0 1 5 0v2",
  sun: "M8 5.2a2.8 2.8 0 1 0 0 5.6a2.8 2.8 0 1 0 0-5.6M8 1.5v1M8 13.5v1M1.5 8h1M13.5 8h1M3.4 3.4l.7.7M11.9 11.9l.7.7M3.4 12.6l.7-.7M11.9 4.1l.7-.7",
  moon: "M13.5 9.5A5.8 5.8 0 0 1 6.5 2.5a5.8 5.8 0 1 0 7 7z",
  leave: "M6.5 2.5h-4v11h4M6.5 8h7M11 5.5L13.5 8L11 10.5",
};
const drawn = new Map();

export function icon(name) {
  if (!drawn.has(name)) {
    const props = { key: name, class: name === "spinner" && "spin", viewBox: "0 0 16 16", "aria-hidden": true };
    drawn.set(name, h("svg.icon", props, h("path", { d: PATHS[name] })));
  }
  return drawn.get(name);
}
