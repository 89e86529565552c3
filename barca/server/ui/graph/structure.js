// Who reads whom, and which groups a node is in.

import { memo } from "../dom.js";
import { project } from "../project.js";

const readers = memo();

export function readersOf(id) {
  const edges = () => project.state.nodes.flatMap((node) => node.inputs.map((input) => [input, node.id]));
  const byInput = readers([project.state], () => Map.groupBy(edges(), ([input]) => input));
  return (byInput.get(id) ?? []).map(([, reader]) => reader);
}

/** The node, all that is above it and all that is below. */
export function lineageOf(id) {
  const reach = (next) => {
    const found = new Set([id]);
    for (const each of found) for (const other of next(each)) found.add(other);
    return found;
  };
  return new Set([...reach((each) => project.nodes.get(each)?.inputs ?? []), ...reach(readersOf)]);
}

/** Innermost first. */
export function groupsOf(id) {
  const group = project.state.groups.find((each) => each.members.includes(id));
  return group ? [group, ...groupsOf(group.id)] : [];
}
