// One run: its status, its failures, its timeline and its log.

import { action, cancel } from "../actions.js";
import { h, memo } from "../dom.js";
import { capital, count, duration, elapsed, number, plain, runTitle, short } from "../format.js";
import { icon } from "../icons.js";
import { RUN_LOOKS } from "../looks.js";
import { badge, code, facts, loaded, notice, section, time } from "../parts.js";
import { project } from "../project.js";
import { use } from "../resources.js";
import { link } from "../route.js";
import { TRIGGERS } from "./list.js";
import { logs } from "./logs.js";
import { timeline } from "./timeline.js";

const fresh = memo();

export function runPage(id) {
  const view = fresh([id], () => ({ going: true }));
  const stamp = () => (view.going ? project.polls : "ended");
  const resource = use(`runs/${encodeURIComponent(id)}/timeline`, stamp());
  view.going = !resource.data || ["pending", "running"].includes(resource.data.run.status);
  return h(
    ".page",
    { key: id },
    h("a.back", { href: link("runs") }, icon("left"), "All runs"),
    loaded(resource, (report) => {
      const { run } = report;
      const live = project.state.live.find((each) => each.run_id === run.run_id && run.status === "running");
      const waits = run.status === "pending" && !report.lanes.length;
      return [
        heading(report),
        h(".figures", figures(report)),
        trouble(report),
        waits &&
          notice("queued", "clock", "It is waiting in the queue.", project.state.queue_paused && " The queue is paused."),
        !waits && [section("Timeline", timeline(report, live)), section("Log", logs(run.run_id, stamp()))],
      ];
    }),
  );
}

function heading({ run, cancellable }) {
  const title = runTitle(run);
  const elsewhere = run.status === "running" && h("span.muted", "It can only be stopped where it was started.");
  const stop = cancellable ? action("Cancel", "stop", () => cancel(run.run_id, title)) : elsewhere;
  return h(".heading", h("h2", title), badge(RUN_LOOKS[run.status]), h(".end", stop));
}

function figures({ run, started }) {
  const [going, waits] = [run.status === "running", run.status === "pending"];
  return facts([
    ["Run", h("span.mono", run.run_id)],
    ["Started by", TRIGGERS[run.triggered_by]],
    ["Overrides", Object.entries(run.params ?? {}).map(([name, value]) => h("div.mono", `${name}=${JSON.stringify(value)}`))],
    [waits ? "Queued" : "Started", time(run.started_at)],
    going ? ["Running for", started && elapsed(started)] : ["Took", duration(run.elapsed_seconds)],
    ["Steps run", !waits && number(run.steps_executed)],
    ["Cached", run.finished_at && number(run.steps_cached)],
  ]);
}

function trouble({ run, failures, failed }) {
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
    run.status === "interrupted" &&
      notice("warn", "warning", "Its process was killed.", " The steps that had finished are cached."),
  ];
}
