// A node, a closed group and an open group, as they are drawn on the graph.

import { h } from "../dom.js";
import { count } from "../format.js";
import { icon } from "../icons.js";
import { captionOf, keysOf, lookOf, worstOf } from "../looks.js";
import { progress } from "../parts.js";
import { project } from "../project.js";

export function boxLook(box) {
  return worstOf(nodesIn(box));
}

/** `props` are for the button, and `marks` are classes. */
export function boxView(box, props, marks) {
  const style = { left: `${box.x}px`, top: `${box.y}px`, width: `${box.width}px`, height: `${box.height}px` };
  const look = boxLook(box);
  const outer = { key: box.id, style, class: [look.tone, ...marks], "data-state": look.name };
  const pressed = { type: "button", "data-id": box.id, ...props };
  if (!box.inside)
    return h("button.card", { ...outer, ...pressed, title: box.id }, nodeFace(project.nodes.get(box.id)));
  const { name, description } = project.state.groups.find((group) => group.id === box.id);
  const toggle = { ...pressed, "aria-expanded": box.open, title: description };
  if (box.open) return h(".frame", outer, h("button", toggle, icon("down"), h("span", name)));
  const alike = nodesIn(box).filter((node) => lookOf(node) === look).length;
  const amount = `${alike < box.inside.length ? `${alike} of ` : ""}${count(box.inside.length, "node")}`;
  return h("button.card.stack", { ...outer, ...toggle }, face(look, name, amount, icon("right")));
}

function nodesIn(box) {
  return (box.inside ?? [box.id]).map((id) => project.nodes.get(id));
}

function nodeFace(node) {
  const keys = keysOf(node);
  const marks = [
    node.checks.length > 0 && checksMark(node.checks),
    node.schedule && h("span.mark", { title: `Scheduled: ${node.schedule}` }, icon("clock")),
    node.kind !== "asset" && h("span.tag", node.kind),
  ];
  return [
    face(lookOf(node), node.name, captionOf(node), marks),
    keys && keys.done < keys.total && progress(keys.done, keys.total),
  ];
}

function checksMark(checks) {
  const states = checks.map((check) => check.state);
  const total = states.length;
  const [passed, failed] = ["passed", "failed"].map((wanted) => states.filter((state) => state === wanted).length);
  const title = failed ? `${count(failed, "check")} failed` : `${passed} of ${count(total, "check")} passed`;
  const tone = failed ? "bad" : passed === total ? "good" : "idle";
  return h("span.mark", { class: tone, title }, icon(failed ? "cross" : "shield"), `${passed}/${total}`);
}

function face(look, name, caption, marks) {
  return [
    h("span.title", icon(look.icon), h("span.name", name), marks),
    h("span.caption", h("b", look.label), caption && ` · ${caption}`),
  ];
}
