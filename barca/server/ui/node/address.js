// The parameters of the page's address that say which node is open.

import { change, link, route } from "../route.js";

const OF_ANY_NODE = ["q", "state", "view", "only", "tab"];

/** Returns the changes that open a node, and drop the last node's chosen key and key filters. */
function parametersOf(id) {
  const dropped = Object.keys(route.parameters).filter((name) => !OF_ANY_NODE.includes(name));
  return id === route.parameters.node ? {} : { ...Object.fromEntries(dropped.map((name) => [name, null])), node: id };
}

export function nodeLink(id, parameters = {}) {
  return link("assets", { ...route.parameters, ...parametersOf(id), ...parameters });
}

export function openNode(id, parameters = {}) {
  change({ ...parametersOf(id), ...parameters });
}
