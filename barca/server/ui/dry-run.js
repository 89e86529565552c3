// What a run would do, from the report of its dry run.

import { h } from "./dom.js";
import { count, number, short } from "./format.js";
import { table } from "./parts.js";

const LARGE = 20;
const [LISTED_NODES, LISTED_KEYS] = [50, 3];

/** Whether a run has no step, is large or may be, or would be stopped by a sink. */
export function needsConfirming({ steps, summary }) {
  const size = summary.will_run + summary.unknown;
  return !size || size > LARGE || steps.some(lacksKeys) || guardedSinks(steps).length > 0;
}

export function dryRunView({ steps, summary: { will_run: sure, unknown, cached } }) {
  const due = steps.filter((step) => step.action !== "cached" && step.action !== "skipped");
  const amounts = [
    sure ? `${count(sure, "step")} will run.` : "No step is due.",
    unknown > 0 && `${number(unknown)} more may run, depending on the results.`,
    cached > 0 && `${number(cached)} ${cached === 1 ? "is" : "are"} cached.`,
  ];
  return h(
    ".dry-run",
    h("strong", amounts.filter(Boolean).join(" ")),
    !due.length && h("span", "It would only update any sinks. To compute a cached result again, use Refresh."),
    due.some(lacksKeys) && h("span", "Some keys are not known yet, and each of them will be a step."),
    due.some((step) => step.kind === "sensor") && h("span", "A sensor's new value may add steps."),
    due.length > 0 && table(["Node", "Steps#", "Why"], due.slice(0, LISTED_NODES).map(row)),
    due.length > LISTED_NODES && h("span.muted", `And ${count(due.length - LISTED_NODES, "more node")}.`),
    pruneChoice(guardedSinks(steps)),
  );
}

/** Lists the first few of `total` keys. */
export function someKeys(keys, total) {
  return keys.join("; ") + (total > keys.length ? `, and ${number(total - keys.length)} more` : "");
}

function row({ id, action, detail, partitions }) {
  const keys = partitions?.will_run > 0 && someKeys(partitions.will_run_keys.slice(0, LISTED_KEYS), partitions.will_run);
  return {
    key: id,
    cells: [
      h("span", { title: id }, short(id)),
      action === "unknown" ? "?" : number(partitions?.will_run ?? 1),
      [detail, keys && h("div.muted.mono", keys)],
    ],
  };
}

function pruneChoice(sinks) {
  const loss = ({ path, refused, names }) =>
    h("div", `The sink ${path} would lose ${count(refused, "key")}: ${someKeys(names, refused)}.`);
  return (
    sinks.length > 0 && [
      sinks.map(loss),
      h("label", h("input", { type: "checkbox", name: "prune" }), " Remove them (--prune). Otherwise the run fails."),
    ]
  );
}

function lacksKeys(step) {
  return step.reason === "partitions_unknown";
}

function guardedSinks(steps) {
  return steps.flatMap((step) => step.sinks ?? []).filter((sink) => sink.refused);
}
