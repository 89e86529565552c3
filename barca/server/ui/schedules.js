// The scheduled nodes: when each fires, how its last tick went, and pausing it.

import { action, post } from "./actions.js";
import { h } from "./dom.js";
import { absolute, count, relative, short } from "./format.js";
import { RUN_LOOKS } from "./looks.js";
import { badge, empty, loaded, notice, runLink, table, time } from "./parts.js";
import { project } from "./project.js";
import { use } from "./resources.js";
import { link } from "./route.js";

export function schedulesPage() {
  const off = use("health", project.state.version).data?.scheduler_enabled === false;
  return h(
    ".page",
    h("h2", "Schedules"),
    loaded(use("schedule", project.polls), (jobs) => {
      if (!jobs.length) {
        return empty(
          "Nothing is scheduled",
          "Give a node ",
          h("code", 'freshness=Schedule("0 5 * * *")'),
          " and the server runs it.",
        );
      }
      return [
        off &&
          notice(
            "warn",
            "pause",
            "This server does not run schedules.",
            " It was started with --no-schedule or --read-only.",
          ),
        table(
          ["Node", "Cron~", "State", "Next tick", "Last tick~", "#"],
          jobs.map((job) => row(job, off)),
        ),
        jobs.filter((job) => job.failing).map(failing),
      ];
    }),
  );
}

function row(job, off) {
  const verb = job.paused ? "resume" : "pause";
  const toggle = () => post(`schedule/${encodeURIComponent(job.id)}/${verb}`);
  const last = RUN_LOOKS[job.last_status];
  return {
    key: job.id,
    cells: [
      h("a.name", { href: link("assets", { node: job.id }) }, short(job.id)),
      h("span.mono", job.cron),
      state(job, off),
      job.paused || job.failing || off
        ? ""
        : h("time", { title: absolute(job.next_fire) }, relative(job.next_fire).replace("just ", "")),
      last
        ? h(".heading.line-up", runLink(job.last_run, badge(last)) || badge(last), time(job.last_fired))
        : h("span.muted", "None yet"),
      action(job.paused ? "Resume" : "Pause", job.paused ? "play" : "pause", toggle, {
        class: "small",
        "aria-label": `${verb} ${short(job.id)}`,
      }),
    ],
  };
}

function state({ paused, paused_until: until, failing: stopped }, off) {
  if (paused) return badge({ tone: "warn", icon: "pause" }, until ? `Paused until ${absolute(until)}` : "Paused");
  if (stopped) return badge(RUN_LOOKS.failed, "Failing");
  return off ? badge(RUN_LOOKS.cancelled, "Off") : badge({ tone: "good", icon: "clock" }, "Active");
}

function failing({ id, failures, last_error: error }) {
  const title = `${short(id)} is skipped after ${count(failures, "failed tick")}.`;
  return notice(
    "bad",
    "cross",
    title,
    " It fires again once it is edited, or run by hand with success.",
    error && h("p.mono", error),
  );
}
