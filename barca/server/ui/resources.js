// A cache of the server's responses. A view requests one each time it is drawn, which keeps it cached.

import { request } from "./api.js";
import { redraw } from "./dom.js";
import { project } from "./project.js";

const REST = 4; // a slow document waits this many times its own cost before it is fetched again
const held = new Map();

/**
 * Returns `{data, error}`, both missing at first. It is fetched again when `stamp` changes.
 * `source` is its path, or a function from the data so far to the next.
 */
export function use(name, stamp, source = name) {
  const entry = held.get(name) ?? held.set(name, { notBefore: 0 }).get(name);
  entry.used = true;
  const due = entry.stamp !== stamp || (entry.error && entry.polls !== project.polls);
  if (due && !entry.loading && !project.problem && performance.now() >= entry.notBefore) {
    Object.assign(entry, { stamp, polls: project.polls });
    fetchInto(entry, source);
  }
  return entry;
}

/** Marks every cached response as stale, after this page has changed something. */
export function expire() {
  for (const entry of held.values()) Object.assign(entry, { stamp: undefined, notBefore: 0 });
}

export function dropUnused() {
  for (const [name, entry] of held) {
    if (entry.used) entry.used = false;
    else held.delete(name);
  }
}

async function fetchInto(entry, source) {
  const started = performance.now();
  entry.loading = true;
  try {
    const data = typeof source === "string" ? (await request(source)).data : await source(entry.data);
    Object.assign(entry, { data, error: null });
  } catch (error) {
    entry.error = error;
  }
  entry.loading = false;
  entry.notBefore = performance.now() + REST * (performance.now() - started);
  redraw();
}
