// The first page: every node as a graph or a list, with search, filters and the chosen node's panel.

import { action, run } from "./actions.js";
import { h } from "./dom.js";
import { capital, duration, number } from "./format.js";
import { focusNode, graphView } from "./graph/graph.js";
import { groupsOf, lineageOf } from "./graph/structure.js";
import { captionOf, keysOf, LOOKS, lookOf } from "./looks.js";
import { nodeLink, openNode } from "./node/address.js";
import { nodePanel } from "./node/panel.js";
import { badge, button, chip, empty, iconButton, searchBox, table, time } from "./parts.js";
import { project } from "./project.js";
import { change, route } from "./route.js";

export function assetsPage({ node: chosen, q = "", state, view, only }) {
  if (!project.nodes.size) {
    return empty(
      "No nodes to show",
      "Add a function with @asset to a Python file of the project, and it appears here.",
    );
  }
  const lineage = project.nodes.has(only) ? lineageOf(only) : null;
  const nodes = project.state.nodes.filter((node) => !lineage || lineage.has(node.id));
  const words = q.toLowerCase().split(/\s+/).filter(Boolean);
  const found = search(nodes, words).filter((node) => !state || lookOf(node).name === state);
  const matches = words.length || state ? new Set(found.map((node) => node.id)) : null;
  const selected = project.nodes.get(chosen);
  return h(
    ".assets",
    toolbar(nodes, matches && found, lineage && project.nodes.get(only)),
    h(
      ".split",
      view === "list" ? list(found, chosen) : graphView({ nodes, matches, selected: selected?.id }),
      selected && nodePanel(selected, closePanel),
    ),
  );
}

/** Returns the nodes that have each word in their own names, and then those that need their groups' or checks'. */
function search(nodes, words) {
  if (!words.length) return nodes;
  const has = (names) => words.every((word) => names.some((name) => name.toLowerCase().includes(word)));
  const related = (node) => [...groupsOf(node.id), ...node.checks].map((each) => each.name);
  const named = nodes.filter((node) => has([node.id, node.name]));
  return [...new Set([...named, ...nodes.filter((node) => has([node.id, node.name, ...related(node)]))])];
}

function toolbar(nodes, found, only) {
  const { q = "", state, view, node: chosen } = route.parameters;
  const tally = Map.groupBy(nodes, lookOf);
  const step = (event) => {
    if ((event.type === "keydown" && event.key !== "Enter") || !found?.length) return;
    const place = found.findIndex((node) => node.id === chosen);
    openNode(found.at(event.shiftKey ? Math.max(place, 0) - 1 : (place + 1) % found.length).id);
  };
  const filter = (look) => {
    const pressed = look.name === state;
    const toggle = () => change({ state: pressed ? null : look.name }, { replace: true });
    return (tally.has(look) || pressed) && chip(look, number(tally.get(look)?.length ?? 0), pressed, toggle);
  };
  const viewButton = (label, name) => {
    const props = { type: "button", "aria-pressed": (view === "list") === (name === "list") };
    return h("button", { ...props, onclick: () => change({ view: name }) }, label);
  };
  return h(
    ".toolbar",
    h(".segments", viewButton("Graph", null), viewButton("List", "list")),
    searchBox("Search nodes", q, (text) => change({ q: text }, { replace: true }), { id: "search", onkeydown: step }),
    h(
      ".chips",
      only && button(`Lineage of ${only.name}`, "close", () => change({ only: null }), { class: "small" }),
      Object.values(LOOKS).map(filter),
    ),
    found &&
      h(
        ".matches",
        h("span.muted", { role: "status" }, `${number(found.length)} found`),
        iconButton("Open the next match (Enter)", "right", step, { disabled: !found.length }),
      ),
    action("Update all", "play", () => run(null), { title: "Compute every asset that is not up to date" }),
  );
}

function list(nodes, chosen) {
  if (!nodes.length) return h(".listing", empty("No node matches"));
  const byName = Map.groupBy(project.state.nodes, (node) => node.name);
  const row = (node) => ({
    key: node.id,
    class: node.id === chosen && "chosen",
    cells: [
      [
        h("a.name", { href: nodeLink(node.id), "data-id": node.id, onclick: openByKey }, node.name),
        byName.get(node.name).length > 1 && h("span.muted.mono", ` ${node.id}`),
      ],
      [badge(lookOf(node)), keysOf(node) && h("span.muted", ` ${captionOf(node)}`)],
      capital(node.kind),
      h(
        "span.clipped.muted",
        { title: node.detail },
        ["cached", "always_runs"].includes(node.state) ? "" : node.detail,
      ),
      time(node.last?.created_at),
      duration(node.last?.elapsed_seconds),
    ],
  });
  return h(".listing", table(["Name", "State", "Kind~", "Why~", "Last run~", "Took#~"], nodes.map(row)));
}

/** The focus goes to the panel, which would otherwise be a Tab away for each row below. */
function openByKey(event) {
  if (event.detail) return;
  event.preventDefault();
  openNode(event.currentTarget.dataset.id);
  queueMicrotask(() => document.querySelector(".panel button")?.focus());
}

function closePanel() {
  const { node } = route.parameters;
  openNode(null, { tab: null });
  focusNode(node);
}

addEventListener("keydown", (event) => {
  if (route.page !== "assets" || event.ctrlKey || event.metaKey || event.target.closest("input, dialog")) return;
  if (event.key === "Escape" && route.parameters.node) closePanel();
  if (event.key === "/") {
    event.preventDefault();
    document.getElementById("search")?.select();
  }
});
