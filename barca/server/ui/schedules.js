// The scheduled nodes: when each fires, how its last tick went, and pausing it.

import { action, post } from "./actions.js";
import { h } from "./dom.js";
import { absolute, capital, relative, short } from "./format.js";
import { RUN_LOOKS } from "./looks.js";
import { badge, empty, loaded, runLink, table, timestamp } from "./parts.js";
import { project } from "./project.js";
import { use } from "./resources.js";
import { link } from "./route.js";

const STATES = {
  active: { label: "Active", tone: "good", icon: "clock", fires: true },
  changed: { label: "Changed", tone: "warn", icon: "warning", fires: true },
  skipping: { label: "Last tick skipped", tone: "warn", icon: "ban", fires: true },
  paused: { label: "Paused", tone: "warn", icon: "pause" },
  failing: { label: "Failing", tone: "bad", icon: "cross" },
  removed: { label: "Removed", tone: "warn", icon: "ban" },
  off: { label: "Off", tone: "idle", icon: "ban" },
};

export function schedulesPage() {
  return h(
    ".page",
    h("h2", "Schedules"),
    loaded(use("schedule", project.polls), (jobs) =>
      jobs.length
        ? table(["Node", "Cron~", "State", "Next tick~", "Last tick~", "#"], jobs.map(row))
        : empty(
            "Nothing is scheduled",
            "Give a node ",
            h("code", 'freshness=Schedule("0 5 * * *")'),
            " and the server runs it.",
          ),
    ),
  );
}

function row(job) {
  const verb = job.paused ? "resume" : "pause";
  const toggle = () => post(`schedule/${encodeURIComponent(job.id)}/${verb}`);
  const last = RUN_LOOKS[job.last_status];
  const next = relative(job.next_fire).replace("just ", "");
  return {
    key: job.id,
    cells: [
      h("a.name", { href: link("assets", { node: job.id }) }, short(job.id)),
      h("span.mono", job.cron),
      state(job),
      STATES[job.state].fires && [timestamp(job.next_fire), h("p.reason", next)],
      last
        ? [runLink(job.last_run, badge(last)) || badge(last), h("p.reason", timestamp(job.last_fired))]
        : h("span.muted", "None yet"),
      job.loaded &&
        action(capital(verb), job.paused ? "play" : "pause", toggle, {
          class: "small",
          "aria-label": `${verb} ${short(job.id)}`,
        }),
    ],
  };
}

function state({ state: name, reason, paused_until: until, failing, last_error: error }) {
  return [
    badge(STATES[name]),
    reason && h("p.reason", `${capital(reason)}.`),
    until && h("p.reason", `Until ${absolute(until)}`),
    failing && error && h("p.reason.mono", error),
  ];
}
