// The panel of the chosen node: its state and why, what can be done to it, and its tabs.

import { action, run } from "../actions.js";
import { query } from "../api.js";
import { h } from "../dom.js";
import { someKeys } from "../dry-run.js";
import { bytes, capital, count, duration, number, short } from "../format.js";
import { groupsOf, readersOf } from "../graph/structure.js";
import { icon } from "../icons.js";
import { captionOf, keysOf, LOOKS, lookOf } from "../looks.js";
import {
  badge,
  button,
  facts,
  failureNotice,
  iconButton,
  loaded,
  notice,
  progress,
  runLink,
  section,
  time,
} from "../parts.js";
import { project } from "../project.js";
import { use } from "../resources.js";
import { change, link, route } from "../route.js";
import { progressBars } from "../runs/logs.js";
import { nodeLink } from "./address.js";
import { history } from "./history.js";
import { partitions } from "./partitions.js";
import { preview } from "./preview.js";
import { results } from "./results.js";

const LISTED = 30;
const CHECKS = {
  passed: { ...LOOKS.cached, label: "Passed" },
  failed: LOOKS.failed,
  pending: { ...LOOKS.never_run, label: "Not run on this result" },
};

export function nodePanel(node, close) {
  const tabs = new Map([
    ["overview", overview],
    node.partitioned ? ["partitions", partitions] : ["data", preview],
    ...(node.partitioned ? [] : [["results", results]]),
    ["history", history],
  ]);
  const current = tabs.has(route.parameters.tab) ? route.parameters.tab : "overview";
  const tab = (name) => {
    const href = link("assets", { ...route.parameters, tab: name });
    return h("a", { key: name, href, "aria-current": name === current && "page" }, capital(name));
  };
  const narrowed = route.parameters.only === node.id;
  return h(
    "aside.panel",
    { "aria-label": "The chosen node" },
    h(
      "header",
      h(".heading", h("h2", node.name), h("span.tag", node.kind), iconButton("Close (Esc)", "close", close)),
      h(
        ".buttons",
        action(node.kind === "sensor" ? "Poll" : node.kind === "task" ? "Run" : "Update", "play", () => run(node), {
          class: "primary",
          title: "Run it, and anything upstream that is stale",
        }),
        node.kind === "asset" &&
          action("Refresh", "refresh", () => run(node, { refresh: true }), {
            title: "Compute it again, even if it is cached",
          }),
        button("Lineage", "lineage", () => change({ only: narrowed ? null : node.id }), {
          "aria-pressed": narrowed,
          title: "Show only its upstream and downstream nodes",
        }),
      ),
      h("nav", { "aria-label": "About the node" }, [...tabs.keys()].map(tab)),
    ),
    h(".body", { key: `${node.id} ${current}` }, tabs.get(current)(node)),
  );
}

function overview(node) {
  return loaded(use(query("node", { id: node.id }), project.state.version), (detail) => [
    standing(node, detail),
    detail.description && h("p.description", detail.description),
    detail.checks.length > 0 && section("Checks", detail.checks.map(check)),
    detail.settable && section("Parameters", parameters(node, detail.settable)),
    section("Details", details(node, detail)),
    neighbours("Reads", node.inputs),
    neighbours("Read by", readersOf(node.id)),
  ]);
}

function standing(node, { cache, detail, failures, is_manual: manual }) {
  const [look, keys] = [lookOf(node), keysOf(node)];
  const title = [look.label, (node.partitioned || look.name === "running") && captionOf(node)].filter(Boolean).join(" · ");
  const said = (...content) => notice(look.tone, look.icon, title, content);
  if (look.name === "running" || look.name === "waiting") {
    const bars = progressBars(node.live.run, node.id);
    return said(keys && progress(keys.done, keys.total), bars, h("p", "In the run ", runLink(node.live.run.run_id)));
  }
  if (look.name !== node.state) return said(); // a run has just changed it
  if (failures) {
    const note = failures.note && `${capital(failures.note)}.`;
    const keysLink = nodeLink(node.id, { tab: "partitions", show: node.state, key: failures.first.key });
    return [
      node.state === "failed"
        ? [failureNotice(title, failures.first), note && notice("warn", "warning", note)]
        : said(h("p", note)),
      failures.keys && h("a", { href: keysLink }, `Show the ${failures.count > 1 ? "keys" : "key"}`),
    ];
  }
  const causes = (cache.changed ?? []).map((cause) => h("li", cause));
  if (causes.length && node.state === "stale" && cache.reason === "changed" && !manual)
    return said(h("p", "Changed since its last result:"), h("ul", causes));
  return said(detail !== "up to date" && h("p", `${capital(detail)}.`));
}

function check({ id, name, state, blocking, failures }) {
  const title = failures?.keys ? `On ${count(failures.count, "key")}` : "On the current result";
  return h(
    ".check",
    { key: id },
    h(".heading", h("span.name", name), !blocking && h("span.tag", "only reports"), badge(CHECKS[state])),
    failures && failureNotice(title, failures.first),
    failures?.count > 1 && h("p.muted", someKeys(failures.keys, failures.count)),
  );
}

/** A form of the parameters that the node depends on. Those that are edited are overridden for one run. */
function parameters(node, values) {
  const text = (value) => (typeof value === "string" ? value : JSON.stringify(value));
  const field = ([name, value]) => [
    name,
    h("input.mono", { name, "aria-label": name, value: text(value), readonly: project.state.read_only }),
  ];
  const onsubmit = (event) => {
    event.preventDefault();
    const edited = [...new FormData(event.target)].filter(([name, value]) => value !== text(values[name]));
    run(node, { params: Object.fromEntries(edited) });
  };
  return h(
    "form.parameters",
    { onsubmit },
    facts(Object.entries(values).map(field)),
    action("Run with these values", "play", null, { type: "submit", title: "Edited values last for this run only" }),
  );
}

function details(node, { place, last_materialization: last, shape, tags = {}, env, is_manual: manual }) {
  const rows = shape?.rows != null && `${number(shape.rows)} row${shape.rows === 1 ? "" : "s"}`;
  const result = [rows, bytes(last?.size_bytes), last?.format].filter(Boolean).join(" · ");
  const outcome = `, ${last?.status === "failed" ? "failed after" : "in"} ${duration(last?.elapsed_seconds)}`;
  return facts([
    ["Defined at", h("span.mono", place)],
    [
      "Group",
      groupsOf(node.id)
        .map((group) => group.name)
        .reverse()
        .join(" / "),
    ],
    ["Last run", last && [time(last.created_at), outcome]],
    ["Result", !node.partitioned && last?.status === "success" && result],
    ["Schedule", node.schedule && h("a.mono", { href: link("schedules") }, node.schedule)],
    ["Freshness", manual && `Manual: ${node.kind === "task" ? "run only when named" : "kept until it is refreshed"}`],
    ["Variables", env.join(", ")],
    [
      "Tags",
      Object.entries(tags)
        .map(([name, value]) => `${name}=${value}`)
        .join(", "),
    ],
  ]);
}

function neighbours(title, ids) {
  const entry = (id) => {
    const look = project.nodes.has(id) ? lookOf(project.nodes.get(id)) : LOOKS.unknown;
    const href = nodeLink(id);
    return h(
      "a.chip",
      { key: id, href, class: look.tone, title: look.label },
      icon(look.icon),
      h("span.clipped", short(id)),
    );
  };
  const more = ids.length > LISTED && h("span.muted", `and ${number(ids.length - LISTED)} more`);
  return ids.length > 0 && section(title, h(".chips", ids.slice(0, LISTED).map(entry), more));
}
