// A node's executions, and what they cost.

import { h } from "../dom.js";
import { bytes, duration, number } from "../format.js";
import { RUN_LOOKS } from "../looks.js";
import { badge, empty, facts, loaded, runLink, section, table, time } from "../parts.js";
import { project } from "../project.js";
import { use } from "../resources.js";

export function history(node) {
  return loaded(use(`stats/${encodeURIComponent(node.id)}`, project.state.version), (stats) => {
    if (!stats.total_runs) return empty("It has not run yet");
    const row = (each) => ({
      cells: [
        h("span", { title: each.error_message }, badge(RUN_LOOKS[each.status])),
        each.partition_key ? h("span.clipped", each.partition_key) : runLink(each.run_id),
        runLink(each.run_id, time(each.created_at)) || time(each.created_at),
        duration(each.elapsed_seconds),
      ],
    });
    return [
      h(
        ".figures",
        facts([
          ["Executions", number(stats.total_runs)],
          ["Failed", number(stats.failed_runs)],
          ["Median", duration(stats.median_elapsed_seconds)],
          ["Slowest", duration(stats.max_elapsed_seconds)],
          ["Peak memory", bytes(stats.max_rss_bytes)],
        ]),
      ),
      section(
        "Latest",
        table(["Outcome", node.partitioned ? "Key" : "Run", "When", "Took#"], stats.recent_runs.map(row)),
      ),
    ];
  });
}
