// A lane for each node of a run, with a bar for each step.

import { h } from "../dom.js";
import { count, duration, number, short } from "../format.js";
import { icon } from "../icons.js";
import { LOOKS } from "../looks.js";
import { now, project } from "../project.js";
import { link } from "../route.js";

const MOST_TICKS = 6;
const STEPS = [0.001, 0.01, 0.1, 1].flatMap((unit) => [unit, 2 * unit, 5 * unit]);
const LONG_STEPS = [10, 15, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 86400, 604800];

/** `live` is the run's entry in the state, while it has one. */
export function timeline({ run, started = now(), lanes: ended }, live) {
  const lanes = new Map(ended.map((lane) => [lane.node, lane]));
  let length = Math.max(run.elapsed_seconds ?? 0, 0.001, ...ended.flatMap((lane) => lane.bars.at(-1).end));
  if (run.status === "running") length = Math.max(length, now() - started);
  for (const [node, { running }] of Object.entries(live?.nodes ?? {})) {
    if (!running) continue;
    const lane = lanes.get(node) ?? { node, steps: 0, bars: [] };
    const mine = Object.entries(live.steps).filter(([step]) => step === node || step.startsWith(`${node}[`));
    const bars = mine.map(([, since]) => ({ start: since - started, end: length, running: true }));
    lanes.set(node, { ...lane, running: true, bars: [...lane.bars, ...bars] });
  }
  if (!lanes.size) {
    const why = { running: "No step has started yet.", success: "Everything was cached, so no step ran." };
    return h("p.muted", why[run.status] ?? "No step finished.");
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

function laneView({ node, steps, failed, running, bars, elapsed_seconds: seconds }, share) {
  const look = running ? LOOKS.running : failed ? LOOKS.failed : { ...LOOKS.cached, label: "Succeeded" };
  const bar = (each) => {
    const what = each.steps > 1 ? count(each.steps, "step") : each.key || short(node);
    const style = { left: share(each.start), width: share(Math.max(0, each.end - each.start)) };
    const tone = each.running ? "busy" : each.failed ? "bad" : "good";
    return h("span.bar", { class: tone, style, title: `${what}: ${duration(each.end - each.start)}` });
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
