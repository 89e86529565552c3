// The results that a node or one of its keys has had: a chart of each number, and a diff between any two.

import { download } from "../actions.js";
import { query } from "../api.js";
import { h, redraw } from "../dom.js";
import { bytes, count, number } from "../format.js";
import { code, empty, facts, iconButton, loaded, runLink, section, table, time } from "../parts.js";
import { project } from "../project.js";
import { use } from "../resources.js";

const [WIDTH, HEIGHT, MARGIN] = [240, 56, 5];
let chosen = { of: null, runs: [] };

/** `key` is a partition's label, and `partition` the same key as `{dimension: [key]}`. */
export function results(node, key = "", partition = null) {
  const name = query("node/results", { id: node.id, key });
  if (chosen.of !== name) chosen = { of: name, runs: [] };
  return loaded(use(name, project.state.version), ({ results }) => {
    if (!results.length) return !key && empty("No result yet");
    const compared = results.filter((each) => chosen.runs.includes(each.run_id));
    const row = (each) => ({
      cells: [
        each.run_id && choice(each.run_id),
        [runLink(each.run_id, time(each.created_at)) || time(each.created_at), each.tags.map(tag)],
        h("span.mono.clipped", { title: each.params }, each.git_commit?.slice(0, 7), each.params && ` ${each.params}`),
        bytes(each.size_bytes),
        iconButton("Download", "download", () => download(node, key, each.path)),
      ],
    });
    return [
      charts(results.toReversed()),
      section(
        "Results",
        table(["Compare", "When", "Commit", "Size#", "File"], results.map(row)),
        results.length > 1 && compared.length < 2 && h("p.muted", "Choose two results to see how they differ."),
      ),
      compared.length === 2 && section("Difference", difference(node, partition, compared)),
    ];
  });
}

const tag = (name) => h("span.tag", name);

function choice(run) {
  const onchange = ({ target }) => {
    chosen.runs = target.checked ? [...chosen.runs.slice(-1), run] : chosen.runs.filter((each) => each !== run);
    redraw();
  };
  return h("input", {
    type: "checkbox",
    "aria-label": `Compare run ${run}`,
    checked: chosen.runs.includes(run),
    onchange,
  });
}

function charts(results) {
  const names = [...new Set(results.flatMap((each) => Object.keys(each.numbers)))];
  const series = names.map((name) => [name, results.filter((each) => Object.hasOwn(each.numbers, name))]);
  const drawn = series.filter(([, points]) => points.length > 1).map(([name, points]) => chart(name, points));
  return drawn.length > 0 && section("Over time", h(".charts", drawn));
}

function chart(name, results) {
  const values = results.map((each) => each.numbers[name]);
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const points = values.map((value, index) => [
    MARGIN + (index * (WIDTH - 2 * MARGIN)) / (values.length - 1),
    HEIGHT - MARGIN - (high > low ? (value - low) / (high - low) : 0.5) * (HEIGHT - 2 * MARGIN),
  ]);
  const text = (value) => value.toLocaleString("en-US", Number.isInteger(value) ? {} : { maximumSignificantDigits: 4 });
  const dot = ([cx, cy], index) =>
    h("circle", { cx, cy, r: 3 }, h("title", `${values[index]} at ${results[index].created_at} UTC`));
  return h(
    "figure.chart",
    { key: name },
    h("figcaption", h("span.clipped", name), h("b", text(values.at(-1)))),
    h(
      "svg",
      { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": `${name}: ${values.map(text).join(", ")}` },
      h("polyline", { points: points.join(" ") }),
      points.map(dot),
    ),
    h("span.muted", `From ${text(low)} to ${text(high)}`),
  );
}

function difference(node, partition, [newer, older]) {
  const parameters = {
    target: node.id,
    at: older.run_id,
    to: newer.run_id,
    partition: partition && JSON.stringify(partition),
  };
  return loaded(use(query("diff", parameters), 0), ({ identical, causes, schema, rows, samples, text }) => {
    const marked = (mark, items) =>
      Object.entries(items).map(([name, type]) => `${mark} ${name} ${[type].flat().join(" → ")}`);
    const columns = schema
      ? [marked("+", schema.added), marked("-", schema.removed), marked("~", schema.changed)].flat()
      : [];
    const lines = (mark, found) => found.map((row) => `${mark} ${JSON.stringify(row)}`);
    const shown = samples ? [...lines("-", samples.removed), ...lines("+", samples.added)].join("\n") : text;
    return [
      facts([
        ["Differs in", causes.join(", ")],
        ["Columns", columns.join(", ")],
        ["Rows", rows && !identical && `${count(rows.added, "row")} added, ${number(rows.removed)} removed`],
      ]),
      identical ? h("p", "The results are identical.") : shown && code(shown, "unwrapped"),
    ];
  });
}
