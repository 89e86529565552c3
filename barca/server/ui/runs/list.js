// The queue, and the running and finished runs.

import { action, cancel, post } from "../actions.js";
import { query } from "../api.js";
import { h } from "../dom.js";
import { count, duration, number, runTitle, seconds, short, wholeSeconds } from "../format.js";
import { RUN_LOOKS } from "../looks.js";
import { badge, button, empty, loaded, notice, searchBox, section, table, timestamp } from "../parts.js";
import { now, project } from "../project.js";
import { use } from "../resources.js";
import { change, link, route } from "../route.js";

export const TRIGGERS = { manual: "Command line", api: "Web UI or API", schedule: "Schedule", client: "Teammate" };
const PAGE = 50;
const FILTERS = {
  All: "",
  Succeeded: "success",
  Failed: "failed,error,interrupted",
  Skipped: "skipped",
  Cancelled: "cancelled",
};

export function runsPage() {
  const queue = use("queue", project.polls);
  const { status = "", search = "", from = "", to = "", limit: given } = route.parameters;
  const limit = Math.max(PAGE, Math.floor(given) || 0);
  const wanted = { status, search, since: midnight(from, 0), until: midnight(to, 1) };
  const path = query("history", { ...wanted, limit });
  const { version, live } = project.state;
  const runs = use("runs", [version, live.length, queue.data?.queued.length, path].join(), path);
  const narrow = (parameters) => change({ ...parameters, limit: null }, { replace: true });
  const day = (label, name, value) =>
    h("label.day", label, h("input", { type: "date", value, onchange: ({ target }) => narrow({ [name]: target.value }) }));
  const listedAsQueued = new Set(queue.data?.queued.slice(0, PAGE).map((run) => run.run_id));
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
      h(
        ".heading.run-filters",
        h(".segments", Object.entries(FILTERS).map(filter)),
        searchBox("Search runs", search, (text) => narrow({ search: text })),
        day("From", "from", from),
        day("To", "to", to),
      ),
      loaded(runs, ({ runs: recorded, total, truncated }) => {
        if (!total && Object.values(wanted).some(Boolean)) return empty("No such run");
        if (!total) return empty("No runs yet", "Start one from Assets, or with barca get.");
        const found = recorded.filter((run) => !listedAsQueued.has(run.run_id));
        if (!found.length) return null;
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

/** The start of a day, or of a later one, in the browser's zone. */
function midnight(day, daysLater) {
  const date = new Date(`${day}T00:00`);
  date.setDate(date.getDate() + daysLater);
  return date.getFullYear() > 1969 && date.getFullYear() < 9999 ? date.toISOString() : null;
}

/** For how many seconds a run that is running has done so, without the time between its attempts. */
export function runningFor({ run_attempts: attempts = [] }) {
  return attempts.reduce((sum, each) => sum + (each.elapsed_seconds ?? Math.max(0, now() - seconds(each.started_at))), 0);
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
      run.cut_off ? badge(RUN_LOOKS.interrupted) : badge(RUN_LOOKS.pending),
      TRIGGERS[run.triggered_by],
      timestamp(run.queued_at),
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
        table(["Run", "Status~", "Started by~", "Queued~", "Place#", "#"], queued.slice(0, PAGE).map(entry)),
        queued.length > PAGE && h("p.muted", `And ${count(queued.length - PAGE, "more run")}`),
      ),
    capacity?.waiting.length > 0 &&
      section("Waiting for capacity", table(["Step", "Weight#", "Waited#"], capacity.waiting.map(step))),
  ];
}

function name(run) {
  return h("a.name", { href: link("runs", { run: run.run_id }), title: `${runTitle(run)} (${run.run_id})` }, runTitle(run));
}

function row(run) {
  const going = run.status === "running";
  const [skipped, why] = Object.entries(run.skipped ?? {})[0] ?? [];
  return {
    key: run.run_id,
    cells: [
      name(run),
      h(
        ".heading.line-up",
        badge(RUN_LOOKS[run.status]),
        run.failure && h("span.clipped.muted", { title: run.failure.error }, `at ${short(run.failure.node)}`),
        skipped && h("span.clipped.muted", { title: why }, run.status === "skipped" ? why : `skipped ${short(skipped)}`),
      ),
      TRIGGERS[run.triggered_by],
      timestamp(run.started_at),
      number(run.steps_executed),
      going ? "" : number(run.steps_cached),
      going ? wholeSeconds(runningFor(run)) : duration(run.elapsed_seconds),
    ],
  };
}
