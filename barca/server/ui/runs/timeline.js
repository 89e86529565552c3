// A lane for each node of a run, with a bar for each step.

import { h } from "../dom.js";
import { count, duration, number, short } from "../format.js";
import { icon } from "../icons.js";
import { RUN_LOOKS } from "../looks.js";
import { now, project } from "../project.js";
import { link } from "../route.js";
import { runningFor } from "./list.js";

const MOST_TICKS = 6;
const STEPS = [0.001, 0.01, 0.1, 1].flatMap((unit) => [unit, 2 * unit, 5 * unit]);
const LONG_STEPS = [10, 15, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 86400, 604800];

/** `live` is the run's entry in the state, while it has one. The time between attempts is left out. */
export function timeline({ run, lanes: ended }, live) {
  const lanes = new Map(ended.map((lane) => [lane.node, lane]));
  const ranFor = run.elapsed_seconds ?? runningFor(run);
  const length = Math.max(ranFor, 0.001, ...ended.flatMap((lane) => lane.bars.map((bar) => bar.end)));
  for (const [node, { running }] of Object.entries(live?.nodes ?? {})) {
    if (!running) continue;
    const lane = lanes.get(node) ?? { node, steps: 0, bars: [] };
    const mine = Object.entries(live.steps).filter(([step]) => step === node || step.startsWith(`${node}[`));
    const bars = mine.map(([, since]) => ({ start: ranFor - (now() - since), end: length, status: "running" }));
    lanes.set(node, { ...lane, status: "running", bars: [...lane.bars, ...bars] });
  }
  if (!lanes.size) {
    const why = { running: "No step has started yet.", success: "Everything was cached, so no step ran." };
    return h("p.muted", why[run.status] ?? "No step ran.");
  }
  const step = [...STEPS, ...LONG_STEPS].find((each) => each * MOST_TICKS >= length) ?? length;
  const ticks = Math.ceil(length / step);
  const share = (seconds) => `${(100 * seconds) / (ticks * step)}%`;
  const axis = Array.from({ length: ticks }, (_, index) => h("span", index ? duration(index * step) : "0"));
  return h(
    ".timeline",
    { style: { "--ticks": ticks } },
    h(".lane.axis", { "aria-hidden": true }, h("span"), h(".track", axis), h("span")),
    [...lanes.values()].map((lane) => laneView(lane, share)),
  );
}

function laneView({ node, status, steps, bars, elapsed_seconds: seconds }, share) {
  const look = RUN_LOOKS[status];
  const bar = (each) => {
    const what = each.steps > 1 ? count(each.steps, "step") : each.key || short(node);
    const style = { left: share(each.start), width: share(Math.max(0, each.end - each.start)) };
    const { tone, label } = RUN_LOOKS[each.status];
    return h("span.bar", { class: tone, style, title: `${what}: ${label}, ${duration(each.end - each.start)}` });
  };
  const shown = project.state.nodes.find((each) => each.checks?.[node])?.id ?? node; // a check is part of its node
  return h(
    ".lane",
    { key: node, class: look.tone },
    h(
      "a",
      { href: link("assets", { node: shown }), title: `${node}: ${look.label}` },
      icon(look.icon),
      h("span.clipped", short(node)),
      steps > 1 && h("span.muted", `×${number(steps)}`),
    ),
    h(".track", bars.map(bar)),
    h("span.numeric.muted", duration(seconds)),
  );
}
