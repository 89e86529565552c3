// The graph on the page: what is open, chosen and dimmed, and moving about it with the keyboard.

import { h, memo, redraw } from "../dom.js";
import { openNode } from "../node/address.js";
import { iconButton } from "../parts.js";
import { project } from "../project.js";
import { route } from "../route.js";
import { Camera } from "./camera.js";
import { boxLook, boxView } from "./cards.js";
import { layOut } from "./layout.js";
import { groupsOf, lineageOf } from "./structure.js";

const OPEN_UP_TO = 40; // with more nodes than this, groups start closed
const MINIMAP = { width: 200, height: 130, least: 36 };
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const ZOOM = 1.3;

const camera = new Camera();
const opened = new Map(); // the groups that the user has opened or closed
const [laidOut, drawnLines, onChoice, onSearch, onLineage] = [memo(), memo(), memo(), memo(), memo()];
let focused = null;
let followed = null;

/** `matches` are the ids that a search or filter leaves, or null with neither. */
export function graphView({ nodes, matches, selected }) {
  onLineage([route.parameters.only], () => camera.forget());
  onSearch([route.parameters.q, route.parameters.state], () => ([followed = selected] = matches ?? []));
  onChoice([selected], () => {
    for (const group of selected ? groupsOf(selected) : []) opened.set(group.id, true);
    followed = selected;
    focused = selected ?? focused;
  });
  const { groups } = project.state;
  const isOpen = (id) => opened.get(id) ?? nodes.length <= OPEN_UP_TO;
  const shape = JSON.stringify([
    nodes.map((node) => [node.id, node.inputs]),
    groups.map((g) => [g.id, g.members, isOpen(g.id)]),
  ]);
  const layout = laidOut([shape], () => layOut(nodes, groups, isOpen));
  const related = selected && lineageOf(selected);
  const holds = (ids, box) => (box.inside ?? [box.id]).some((id) => ids.has(id));
  const wanted = matches || related ? new Set([...(matches ?? []), ...(related ?? [])]) : project.nodes;
  const lit = new Set(layout.boxes.filter((box) => holds(wanted, box)).map((box) => box.id));
  const entry = layout.boxes.find((box) => box.id === focused) ?? layout.boxes[0];
  const card = (box) => {
    const props = { tabindex: box === entry ? 0 : -1, "aria-current": box.id === selected, onclick: () => choose(box) };
    const onfocus = ({ target }) => {
      focused = box.id;
      if (target.matches(":focus-visible")) camera.reveal(box.open ? { ...box, width: 200, height: 40 } : box);
      redraw();
    };
    return boxView(box, { ...props, onfocus }, [!lit.has(box.id) && (matches ? "dim" : "aside")]);
  };
  const stage = {
    role: "group",
    "aria-label": "Graph. The arrow keys move between nodes, and Enter opens one.",
    mounted: (element) => camera.attach(element),
    updated: () =>
      camera.frame(
        layout,
        layout.boxes.find((box) => box.id === followed || (!box.open && box.inside?.includes(followed))),
      ),
    onkeydown: (event) => press(event, layout, entry),
  };
  const traced = !!selected;
  return h(
    ".graph",
    h(
      ".stage",
      stage,
      h(
        ".world",
        drawnLines([layout, [...lit].join(), traced], () => lines(layout, lit, traced)),
        layout.boxes.map(card),
      ),
    ),
    controls(groups, isOpen),
    minimap(layout, lit),
  );
}

export function focusNode(id) {
  queueMicrotask(() => document.querySelector(`[data-id="${CSS.escape(id)}"]`)?.focus({ preventScroll: true }));
}

function choose(box) {
  if (!box.inside) return openNode(box.id);
  opened.set(box.id, !box.open);
  followed = box.id;
  redraw();
  focusNode(box.id);
}

/** All the lines of one kind are one path, which is far cheaper to draw and to fade evenly. */
function lines(layout, lit, traced) {
  const kinds = Object.groupBy(layout.lines, ({ from, to }) => (lit.has(from) && lit.has(to) ? "lit" : "faint"));
  const path = (kind, marks) => h("path", { class: marks, d: (kinds[kind] ?? []).map((line) => line.path).join("") });
  return h("svg.lines", { "aria-hidden": true }, path("faint", "faint"), path("lit", traced && "traced"));
}

function controls(groups, isOpen) {
  const allOpen = groups.every((group) => isOpen(group.id));
  const toggleAll = () => {
    for (const group of groups) opened.set(group.id, !allOpen);
    camera.forget();
    redraw();
  };
  return h(
    ".controls",
    iconButton("Zoom in (+)", "plus", () => camera.zoom(ZOOM)),
    iconButton("Zoom out (-)", "minus", () => camera.zoom(1 / ZOOM)),
    iconButton("Fit the whole graph (0)", "fit", () => camera.fit()),
    groups.length > 0 &&
      h("button.icon-button.wide", { type: "button", onclick: toggleAll }, allOpen ? "Close groups" : "Open groups"),
  );
}

function minimap({ width, height, boxes }, lit) {
  const scale = Math.min(MINIMAP.width / width, MINIMAP.height / height);
  const length = (value) => `${Math.max(MINIMAP.least, value * scale)}px`;
  const steer = (event) => {
    if (!event.buttons) return;
    const map = event.currentTarget.getBoundingClientRect();
    event.currentTarget.setPointerCapture(event.pointerId);
    camera.centre(((event.clientX - map.left) / map.width) * width, ((event.clientY - map.top) / map.height) * height);
  };
  const dot = (box) => {
    const { x, y, width, height } = box;
    return h("rect", { key: box.id, x, y, width, height, class: [boxLook(box).tone, !lit.has(box.id) && "dim"] });
  };
  return h(
    ".minimap",
    {
      "aria-hidden": true,
      style: { width: length(width), height: length(height) },
      onpointerdown: steer,
      onpointermove: steer,
    },
    h(
      "svg",
      { viewBox: `0 0 ${width} ${height}`, preserveAspectRatio: "none" },
      boxes.filter((box) => !box.open).map(dot),
    ),
    h(".window"),
  );
}

function press(event, layout, from) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const zoom = { "+": ZOOM, "=": ZOOM, "-": 1 / ZOOM }[event.key];
  if (zoom) camera.zoom(zoom);
  else if (event.key === "0") camera.fit();
  else if (event.key in ARROWS) focusNode((neighbour(layout, from, ARROWS[event.key]) ?? from).id);
  else return;
  event.preventDefault();
}

/** Finds the nearest box in a direction. Along the flow, a box joined by an edge comes first. */
function neighbour({ boxes, lines, downward }, from, [right, down]) {
  const joined = new Set(
    lines.flatMap((line) => (line.from === from.id ? [line.to] : line.to === from.id ? [line.from] : [])),
  );
  const withFlow = downward === !!down;
  const cost = (box) => {
    const [x, y] = [box.x - from.x, box.y - from.y];
    const [ahead, aside] = [x * right + y * down, Math.abs(x * down + y * right)];
    return ahead <= 0 ? Infinity : ahead + 3 * aside + (withFlow && !joined.has(box.id) ? 1e6 : 0);
  };
  return boxes.filter((box) => cost(box) < Infinity).sort((a, b) => cost(a) - cost(b))[0];
}
