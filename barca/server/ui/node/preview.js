// One result: its first rows and its schema, or its failure.

import { query } from "../api.js";
import { h } from "../dom.js";
import { bytes, capital, count, duration } from "../format.js";
import { code, empty, failureNotice, loaded, notice, section, time } from "../parts.js";
import { project } from "../project.js";
import { use } from "../resources.js";

const NUMERIC = /^(u?int|float|double|decimal)/;

/** `key` is a partition's label, such as `month=3`. */
export function preview(node, key) {
  return loaded(use(query("node/sample", { id: node.id, key }), project.state.version), ({ failure, ...report }) => [
    failure && failureNotice("Failed", failure),
    report.failed_checks.map(failedCheck),
    report.result
      ? result(node, report)
      : !failure && empty("No result yet", "Its schema and first rows appear here once it has run."),
  ]);
}

function failedCheck({ name, blocking, failure }) {
  return failureNotice(`The check ${name} failed${blocking ? "" : ", which only reports"}`, failure);
}

function result(node, { current, older, result: made, shape, table, text, images = [], omissions = [] }) {
  const size = [
    shape.rows != null && count(shape.rows, "row"),
    bytes(made.size_bytes),
    made.format,
    duration(made.elapsed_seconds),
  ];
  const types = new Map(shape.columns?.map((column) => [column.name, column.type]));
  const unread =
    made.format === "pickle" && !images.length
      ? "A pickle is not shown, since reading it would run code."
      : shape.note && `${capital(shape.note)}.`;
  return [
    older
      ? notice("warn", "warning", "This is the older result, from before the failure.")
      : !current &&
        node.kind === "asset" &&
        notice("warn", "warning", "This is its last result, which may be out of date."),
    h("p.muted", `${size.filter(Boolean).join(" · ")} · `, time(made.created_at)),
    unread && h("p", unread),
    omissions.length > 0 && !images.length && h("p.omissions", omissions.join(" ")),
    table && section("Rows", rows(table, types)),
    images.length > 0 && section("Images", images.map(image)),
    text && !images.length && section("Value", code(text)),
    shape.names &&
      section(
        count(shape.files, "file"),
        code(shape.names.join("\n") + (shape.files > shape.names.length ? "\n…" : "")),
      ),
    types.size > 0 &&
      section(
        "Schema",
        h(
          "dl.schema",
          [...types].map(([name, type]) => h("div", h("dt", name), h("dd", type))),
        ),
      ),
  ];
}

function image({ name, url }) {
  return h(
    "figure.image",
    { key: name },
    h("img", { src: url, alt: name || "The result" }),
    h("figcaption.muted", name),
  );
}

function rows({ columns, rows }, types) {
  const aligned = columns.map((name) => NUMERIC.test(types.get(name)) && "numeric");
  const cell = (value, index) =>
    h("td", { class: [aligned[index], value === null && "null"], title: value }, value ?? "null");
  return h(
    ".table.sample",
    { tabindex: 0, role: "region", "aria-label": "Sample rows" },
    h(
      "table",
      h(
        "thead",
        h(
          "tr",
          columns.map((name, index) => h("th", { scope: "col", class: aligned[index] }, name)),
        ),
      ),
      h(
        "tbody",
        rows.map((row) => h("tr", row.map(cell))),
      ),
    ),
  );
}
