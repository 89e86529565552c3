// The queue, and the running and finished runs.

import { action, cancel, post } from "../actions.js";
import { query } from "../api.js";
import { h } from "../dom.js";
import { count, duration, elapsed, number, runTitle, seconds, short } from "../format.js";
import { RUN_LOOKS } from "../looks.js";
import { badge, button, empty, loaded, notice, section, table, time } from "../parts.js";
import { project } from "../project.js";
import { use } from "../resources.js";
import { change, link, route } from "../route.js";

export const TRIGGERS = { manual: "Command line", api: "Web UI or API", schedule: "Schedule", client: "Teammate" };
const PAGE = 50;
const FILTERS = { All: "", Succeeded: "success", Failed: "failed,error,interrupted", Cancelled: "cancelled" };

export function runsPage() {
  const queue = use("queue", project.polls);
  const { status = "", limit: given } = route.parameters;
  const limit = Math.max(PAGE, Math.floor(given) || 0);
  const stamp = [project.state.version, project.state.live.length, limit].join();
  const runs = use(`runs ${status}`, stamp, query("history", { status, limit }));
  const filter = ([label, value]) => {
    const onclick = () => change({ status: value, limit: null });
    return h("button", { type: "button", "aria-pressed": value === status, onclick }, label);
  };
  return h(
    ".page",
    h(
      ".heading",
      h("h2", "Runs"),
      queue.data && h(".heading.end", h("span.muted", load(queue.data)), pauseButton(queue.data)),
    ),
    queue.data && waiting(queue.data),
    h(
      ".section",
      h(".heading", h(".segments", Object.entries(FILTERS).map(filter))),
      loaded(runs, ({ runs: found, total, truncated }) => {
        if (!found.length)
          return status ? empty("No such run") : empty("No runs yet", "Start one from Assets, or with barca get.");
        const more = () => change({ limit: limit + 4 * PAGE }, { replace: true });
        return [
          table(["Run", "Status", "Started by~", "Started", "Ran#~", "Cached#~", "Took#~"], found.map(row)),
          truncated &&
            h(
              ".heading",
              button("Show more", null, more),
              h("span.muted", `${number(found.length)} of ${number(total)}`),
            ),
        ];
      }),
    ),
  );
}

function load({ running, queued, max_runs: most, capacity }) {
  const weight = capacity && ` · weight ${capacity.in_use} of ${capacity.total} in use`;
  return [`Queue: ${running.length} of ${most} running · ${number(queued.length)} waiting`, weight];
}

function pauseButton({ paused }) {
  return paused
    ? action("Resume the queue", "play", () => post("queue/resume"))
    : action("Pause the queue", "pause", () => post("queue/pause"));
}

function waiting({ paused, draining, queued, capacity }) {
  const entry = (run) => ({
    key: run.run_id,
    cells: [
      name(run),
      TRIGGERS[run.triggered_by],
      time(run.queued_at),
      run.position,
      action("Cancel", null, () => cancel(run.run_id, runTitle(run)), { class: "small" }),
    ],
  });
  const step = (each) => ({
    cells: [
      h("a.name", { href: link("runs", { run: each.run_id }) }, short(each.node_id)),
      each.weight,
      duration(each.waiting_seconds),
    ],
  });
  return [
    draining && notice("warn", "warning", "The server is stopping.", " Queued runs start when it is back."),
    paused && notice("warn", "pause", "The queue is paused.", " Runs that are going finish, and new ones wait."),
    queued.length > 0 &&
      section(
        "Queued",
        table(["Run", "Started by~", "Queued~", "Place#", "#"], queued.slice(0, PAGE).map(entry)),
        queued.length > PAGE && h("p.muted", `And ${count(queued.length - PAGE, "more run")}`),
      ),
    capacity?.waiting.length > 0 &&
      section("Waiting for capacity", table(["Step", "Weight#", "Waited#"], capacity.waiting.map(step))),
  ];
}

function name(run) {
  return h("a.name", { href: link("runs", { run: run.run_id }), title: run.run_id }, runTitle(run));
}

function row(run) {
  const going = run.status === "running";
  return {
    key: run.run_id,
    cells: [
      name(run),
      h(
        ".heading.line-up",
        badge(RUN_LOOKS[run.status]),
        run.failure && h("span.clipped.muted", { title: run.failure.error }, `at ${short(run.failure.node)}`),
      ),
      TRIGGERS[run.triggered_by],
      time(run.started_at),
      number(run.steps_executed),
      going ? "" : number(run.steps_cached),
      going ? elapsed(seconds(run.started_at)) : duration(run.elapsed_seconds),
    ],
  };
}
