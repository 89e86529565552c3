// One run: its request, its status, its failures, its attempts, its timeline and its log.

import { action, cancel, submit } from "../actions.js";
import { h, memo } from "../dom.js";
import { capital, count, duration, number, plain, runTitle, short, wholeSeconds } from "../format.js";
import { icon } from "../icons.js";
import { RUN_LOOKS } from "../looks.js";
import { badge, code, facts, loaded, notice, runLink, section, table, timestamp } from "../parts.js";
import { project } from "../project.js";
import { use } from "../resources.js";
import { link } from "../route.js";
import { runningFor, TRIGGERS } from "./list.js";
import { logs } from "./logs.js";
import { timeline } from "./timeline.js";

const LISTED = 12;
const SWITCHES = { prune: "--prune", take_over: "--take-over", cascade: "--no-cascade" };
const fresh = memo();

export function runPage(id) {
  const view = fresh([id], () => ({ going: true }));
  const stamp = () => (view.going ? project.polls : project.state.started_at);
  const resource = use(`runs/${encodeURIComponent(id)}/timeline`, stamp());
  view.going = !resource.data || resource.data.run.queued || resource.data.run.status === "running";
  return h(
    ".page",
    { key: id },
    h("a.back", { href: link("runs") }, icon("left"), "All runs"),
    loaded(resource, (report) => {
      const { run } = report;
      const live = project.state.live.find((each) => each.run_id === run.run_id && run.status === "running");
      return [
        heading(report),
        h(".figures", figures(run)),
        run.request && h(".request", request(run)),
        trouble(report),
        queueNotice(run),
        run.run_attempts?.length > 1 && section("Attempts", attempts(run)),
        run.status !== "pending" && [
          section("Timeline", timeline(report, live)),
          section("Log", logs(run.run_id, stamp())),
        ],
      ];
    }),
  );
}

function heading(report) {
  const title = runTitle(report.run);
  return h(".heading", h("h2", title), badge(RUN_LOOKS[report.run.status]), h(".heading.end", actions(report, title)));
}

function actions({ run, can_retry: canRetry, not_repeatable: why }, title) {
  if (project.state.read_only) return null;
  if (run.queued) return action("Cancel", "stop", () => cancel(run.run_id, title));
  if (run.status === "running") return h("span.muted", "It can only be stopped where it was started.");
  if (why) return h("span.muted", `It cannot be repeated: ${why}.`);
  const again = { path: `runs/${encodeURIComponent(run.run_id)}/rerun`, name: title, ask: true };
  const retry = () => submit({ only_failed: true }, { ...again, title: `Retry what failed in ${title}?` });
  return [
    canRetry && action("Retry what failed", "play", retry, { class: "primary" }),
    action("Run again", "repeat", () => submit({}, { ...again, title: `Repeat ${title}?` })),
  ];
}

function figures(run) {
  const [going, waits] = [run.status === "running", run.status === "pending"];
  return facts([
    ["Run", h("span.mono", run.run_id)],
    ["Started by", TRIGGERS[run.triggered_by]],
    [waits ? "Queued" : "Started", timestamp(run.started_at)],
    going ? ["Running for", wholeSeconds(runningFor(run))] : ["Took", duration(run.elapsed_seconds)],
    ["Steps run", !waits && number(run.steps_executed)],
    ["Cached", run.finished_at && number(run.steps_cached)],
  ]);
}

function request({ request: given, params = {} }) {
  const list = (texts) => {
    const [first, rest] = [texts.slice(0, LISTED), texts.slice(LISTED)].map((some) => h("span.mono", some.join("; ")));
    const more = texts.length > LISTED && h("details", h("summary", `${number(texts.length - LISTED)} more`), rest);
    return texts.length > 0 && [first, more];
  };
  const keysOf = ([name, texts]) => texts.map((text) => `${name}=${text}`);
  const together = (keys) => Object.entries(keys).map(([name, texts]) => `${name}=${texts.join(",")}`);
  const { partition = {} } = given;
  const partitions = Array.isArray(partition)
    ? partition.map((keys) => together(keys).join(" "))
    : Object.entries(partition).flatMap(keysOf);
  return facts([
    ["Targets", list(given.targets ?? []) || "All assets"],
    ["Files", list(given.files ?? [])],
    ["Partitions", list(partitions)],
    ["Refresh", given.refresh_all ? "All assets" : list(given.refresh ?? [])],
    ["Overrides", list(Object.entries(params).map(([name, value]) => `${name}=${JSON.stringify(value)}`))],
    ["Options", list(Object.keys(SWITCHES).flatMap((name) => (name in given ? SWITCHES[name] : [])))],
    ["Retry of", runLink(given.retry_of)],
  ]);
}

function queueNotice({ queued, status }) {
  const paused = project.state.queue_paused && " The queue is paused.";
  if (status === "pending") return notice("queued", "clock", "It is waiting in the queue.", paused);
  if (!queued || status !== "interrupted") return null;
  return notice("queued", "clock", "It is queued to continue, which repeats no finished task.", paused);
}

function attempts(run) {
  const row = ({ started_at: started, elapsed_seconds: seconds, status, stopped = [] }, index) => ({
    cells: [index + 1, badge(RUN_LOOKS[status]), timestamp(started), stopped.map(short).join(", "), duration(seconds)],
  });
  return table(["Attempt", "Status", "Started~", "Stopped during~", "Took#"], run.run_attempts.map(row));
}

function trouble({ run, failures, failed, note }) {
  const failure = ({ step, error, traceback }) =>
    h(
      "details.failure.bad",
      { key: step, open: failed === 1 },
      h("summary", icon("cross"), h("strong.clipped", short(step)), h("span.clipped", plain(error)), icon("down")),
      code(traceback || error, traceback && "unwrapped"),
    );
  return [
    failed > 0 && section(count(failed, "failure"), failures.map(failure)),
    failed > failures.length && h("p.muted", `And ${count(failed - failures.length, "more failure")}`),
    !failed &&
      run.error &&
      notice(
        "bad",
        "cross",
        run.failed_node ? `${short(run.failed_node)} failed` : "It was stopped",
        code(capital(run.error)),
      ),
    run.status === "interrupted" && !run.error && notice("warn", "warning", "It was cut off: its process was killed."),
    Object.entries(run.skipped ?? {}).map(([node, why]) =>
      notice("warn", "ban", `${short(node)} was skipped.`, ` ${capital(why)}.`),
    ),
    note && !run.queued && h("p.muted.rerun-note", note),
  ];
}
