// The graph's edges, and which groups a node is in.

import { memo } from "../dom.js";
import { project } from "../project.js";

const [readers, parents] = [memo(), memo()];

export function readersOf(id) {
  const edges = () => project.state.nodes.flatMap((node) => node.inputs.map((input) => [input, node.id]));
  const byInput = readers([project.state], () => Map.groupBy(edges(), ([input]) => input));
  return (byInput.get(id) ?? []).map(([, reader]) => reader);
}

/** Returns the node with everything upstream and downstream of it. */
export function lineageOf(id) {
  const reach = (next) => {
    const found = new Set([id]);
    for (const each of found) for (const other of next(each)) found.add(other);
    return found;
  };
  return new Set([...reach((each) => project.nodes.get(each)?.inputs ?? []), ...reach(readersOf)]);
}

/** Returns the groups that contain a node, innermost first. */
export function groupsOf(id) {
  const members = () => project.state.groups.flatMap((group) => group.members.map((member) => [member, group]));
  const group = parents([project.state], () => new Map(members())).get(id);
  return group ? [group, ...groupsOf(group.id)] : [];
}
