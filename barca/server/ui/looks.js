// How each state looks. Each has words and a shape of its own, so colour is never the only sign.

import { count, duration, elapsed, number, relative } from "./format.js";

const look = (name, label, tone, icon) => [name, { name, label, tone, icon }];

/** In order of how much they need attention. A group looks like the first of its members. */
export const LOOKS = Object.fromEntries([
  look("failed", "Failed", "bad", "cross"),
  look("check_failed", "Check failed", "bad", "cross"),
  look("running", "Running", "busy", "spinner"),
  look("waiting", "Waiting", "queued", "clock"),
  look("not_ready", "Not ready", "warn", "clock"),
  look("blocked", "Blocked", "warn", "ban"),
  look("stale", "Stale", "warn", "warning"),
  look("partial", "Partial", "warn", "half"),
  look("never_run", "Never run", "idle", "dashed"),
  look("unknown", "Undecided", "idle", "question"),
  look("unsynced", "Unsynced", "warn", "upload"),
  look("cached", "Up to date", "good", "check"),
  look("always_runs", "Always runs", "plain", "repeat"),
]);

export const RUN_LOOKS = Object.fromEntries([
  look("pending", "Queued", "queued", "clock"),
  look("running", "Running", "busy", "spinner"),
  look("success", "Succeeded", "good", "check"),
  look("not_ready", "Not ready", "warn", "clock"),
  look("skipped", "Skipped", "warn", "ban"),
  look("failed", "Failed", "bad", "cross"),
  look("error", "Error", "bad", "cross"),
  look("cancelled", "Cancelled", "idle", "ban"),
  look("interrupted", "Interrupted", "warn", "warning"),
]);

/** A node's state is refreshed only now and then during a run, so the state that the run reports wins. */
export function lookOf(node) {
  return LOOKS[node.live?.state ?? node.state] ?? LOOKS.unknown;
}

export function worstOf(nodes) {
  const found = new Set(nodes.map(lookOf));
  return Object.values(LOOKS).find((each) => found.has(each)) ?? LOOKS.unknown;
}

/** How many of its keys are done, when there is more than one. */
export function keysOf(node) {
  if (node.live?.total > 1) return node.live;
  return node.keys && node.kind === "asset" ? { done: node.keys.cached, total: node.keys.total } : null;
}

/** The few words that follow a node's state. */
export function captionOf(node) {
  const [{ name }, keys] = [lookOf(node), keysOf(node)];
  if (["failed", "check_failed"].includes(name) && node.partitioned) {
    const failed = node.live?.failed || (name === node.state && node.failed);
    return failed ? count(failed, "key") : "";
  }
  if (keys) return keys.done === keys.total ? count(keys.total, "key") : `${number(keys.done)}/${number(keys.total)}`;
  if (name === "running") return node.live.run.steps[node.id] ? elapsed(node.live.run.steps[node.id]) : "";
  if (!node.last || node.live) return "";
  return name === "cached"
    ? duration(node.last.elapsed_seconds)
    : ["failed", "not_ready", "always_runs"].includes(name) && relative(node.last.created_at);
}
