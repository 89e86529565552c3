// From nodes and groups to boxes and lines. An open group is laid out by itself, and is then one
// large box in the level above. Parts that no edge joins are packed in rows.

import { arrange } from "./layers.js";

const CARD = { width: 212, height: 56 };
const FRAME = { side: 18, top: 46 };
const PART_GAP = 48;
const CROWDED = 100; // with more boxes, the lines between layers get more room
const NARROW = { across: 3 * CARD.width + 60, boxes: 24 };

/**
 * `nodes` are `{id, inputs}`, `groups` are `{id, members}`, and `isOpen` takes a group's id.
 * Returns `{width, height, downward, boxes, lines}`. A box is `{id, x, y, width, height}`, with
 * `inside` (the ids of all its nodes) and `open` for a group. A line is `{from, to, path}`.
 * A small, slender graph runs downward, where it fits beside the panel.
 */
export function layOut(nodes, groups, isOpen) {
  const attempt = (downward) => new Layout(nodes, groups, isOpen, downward).result();
  const sideways = attempt(false);
  if (sideways.boxes.length > NARROW.boxes) return sideways;
  const downward = attempt(true);
  return downward.width <= NARROW.across && sideways.width > NARROW.across ? downward : sideways;
}

/** It always works from left to right. For a downward graph the axes are swapped going in and out. */
class Layout {
  constructor(nodes, groups, isOpen, downward) {
    this.downward = downward;
    this.gap = downward ? { x: 44, y: 28 } : { x: 68, y: 18 };
    const level = () => ({ children: [], edges: new Map(), ports: new Map() });
    this.root = level();
    const parents = new Map(groups.flatMap((group) => group.members.map((member) => [member, group.id])));
    const [boxes, chains] = [new Map(), new Map()];
    for (const node of nodes) {
      const ids = [node.id];
      while (parents.has(ids[0])) ids.unshift(parents.get(ids[0]));
      const chain = [this.root];
      for (const id of ids) {
        if (!boxes.has(id)) {
          const group = id !== node.id && { inside: [], open: isOpen(id), ...level() };
          boxes.set(id, { id, ...this.turned(CARD), ...group });
          chain.at(-1).children.push(boxes.get(id));
        }
        chain.push(boxes.get(id));
        chain.at(-1).inside?.push(node.id);
        if (!chain.at(-1).open) break;
      }
      chains.set(node.id, chain);
    }
    this.boxes = [...boxes.values()];
    if (this.boxes.length > CROWDED) this.gap.x *= 1.5;
    this.lines = new Map();
    for (const { id, inputs } of nodes) {
      for (const input of inputs) if (chains.has(input)) this.connect(chains.get(input), chains.get(id));
    }
  }

  turned({ width, height }) {
    return this.downward ? { width: height, height: width } : { width, height };
  }

  /**
   * A line is an edge at the level where its ends part. In each open group on the way it is one
   * more, from or to a port on the group's side, so that it passes between the boxes there.
   */
  connect(above, below) {
    const depth = above.findIndex((box, index) => box !== below[index]);
    if (depth < 0) return;
    const [from, to] = [above.at(-1), below.at(-1)];
    const edge = (level, tail, head) => once(level.edges, [tail.id, head.id], () => ({ from: tail, to: head }));
    const port = (level, side) => once(level.ports, [side, from.id], (id) => ({ id, port: side, width: 0, height: 0 }));
    const leaving = above
      .slice(depth, -1)
      .map((level, index) => edge(level, above[depth + index + 1], port(level, "out")));
    const entering = below
      .slice(depth, -1)
      .map((level, index) => edge(level, port(level, "in"), below[depth + index + 1]));
    const edges = [...leaving.reverse(), edge(above[depth - 1], above[depth], below[depth]), ...entering];
    once(this.lines, [from.id, to.id], () => ({ from, to, edges }));
  }

  result() {
    const size = this.measure(this.root);
    this.place(this.root, 0, 0);
    const lines = [...this.lines.values()].map((line) => ({
      from: line.from.id,
      to: line.to.id,
      path: this.path(line),
    }));
    const boxes = this.boxes.map(({ id, x, y, inside, open, ...box }) => ({
      ...{ id, inside, open, ...this.turned(box) },
      ...(this.downward ? { x: y, y: x } : { x, y }),
    }));
    return { ...this.turned(size), downward: this.downward, boxes, lines };
  }

  measure(level) {
    const margin = this.turned({ width: 2 * FRAME.side, height: FRAME.side + FRAME.top });
    for (const box of level.children.filter((each) => each.open)) {
      const { width, height } = this.measure(box);
      Object.assign(box, { width: width + margin.width, height: height + margin.height });
    }
    const [boxes, edges] = [[...level.children, ...level.ports.values()], [...level.edges.values()]];
    level.parts = level.ports.size ? [{ boxes, edges }] : connectedParts(boxes, edges);
    for (const part of level.parts) Object.assign(part, arrange(part.boxes, part.edges, this.gap));
    return pack(level.parts, this.gap.y);
  }

  place(level, left, top) {
    const [insetX, insetY] = this.downward ? [FRAME.top, FRAME.side] : [FRAME.side, FRAME.top];
    for (const part of level.parts) {
      const origin = { x: left + part.x, y: top + part.y };
      for (const edge of part.edges) edge.origin = origin;
      for (const box of part.boxes) {
        box.x += origin.x;
        box.y += origin.y;
        if (box.open) this.place(box, box.x + insetX, box.y + insetY);
      }
    }
  }

  /** Straight stretches `[x1, x2, y]` through the layers, with a curve between each two. */
  path({ from, to, edges }) {
    const point = (x, y) => (this.downward ? `${y} ${x}` : `${x} ${y}`);
    const reach = (edge) => edge.origin.x + edge.entry;
    const stretches = edges.flatMap(({ from: tail, via, exit, origin }, index) => {
      const before = edges[index - 1];
      const start = tail.port ? tail : (before?.to ?? from);
      return [
        [tail.port ? reach(before) : start.x + start.width, origin.x + exit, start.y + start.height / 2],
        ...via.map(([x1, x2, y]) => [origin.x + x1, origin.x + x2, origin.y + y]),
      ];
    });
    stretches.push([reach(edges.at(-1)) - 8, to.x - 2, to.y + to.height / 2]);
    const pieces = stretches.map(([x1, x2, y], index) => {
      if (!index) return `M${point(x1, y)}L${point(x2, y)}`;
      const [, x0, y0] = stretches[index - 1];
      const bend = x1 > x0 ? (x1 - x0) / 2 : this.gap.x * 2;
      return `C${point(x0 + bend, y0)} ${point(x1 - bend, y)} ${point(x1, y)}L${point(x2, y)}`;
    });
    const [, x, y] = stretches.at(-1);
    return `${pieces.join("")}M${point(x - 5, y - 4)}L${point(x, y)}L${point(x - 5, y + 4)}`;
  }
}

function once(map, names, make) {
  const key = JSON.stringify(names);
  return map.get(key) ?? map.set(key, make(key)).get(key);
}

function connectedParts(boxes, edges) {
  const neighbours = new Map(boxes.map((box) => [box, []]));
  for (const { from, to } of edges) {
    neighbours.get(from).push(to);
    neighbours.get(to).push(from);
  }
  const firstOf = new Map();
  for (const first of boxes) {
    const reached = new Set(firstOf.has(first) ? [] : [first]);
    for (const box of reached) {
      firstOf.set(box, first);
      for (const next of neighbours.get(box)) reached.add(next);
    }
  }
  const edgesOf = Map.groupBy(edges, (edge) => firstOf.get(edge.from));
  const parts = [...Map.groupBy(boxes, (box) => firstOf.get(box))];
  return parts.map(([first, members]) => ({ boxes: members, edges: edgesOf.get(first) ?? [] }));
}

/** Packs the parts in rows, largest first, so that the whole has about the shape of a screen. */
function pack(parts, rowGap) {
  parts.sort((a, b) => b.boxes.length - a.boxes.length);
  const area = parts.reduce((sum, part) => sum + (part.width + PART_GAP) * (part.height + PART_GAP), 0);
  const limit = parts.reduce((most, part) => Math.max(most, part.width), Math.sqrt(area * 1.6));
  const size = { width: 0, height: 0 };
  let [x, y] = [0, 0];
  for (const part of parts) {
    if (x + part.width > limit) [x, y] = [0, size.height + (part.edges.length ? PART_GAP : rowGap)];
    Object.assign(part, { x, y });
    size.width = Math.max(size.width, x + part.width);
    size.height = Math.max(size.height, y + part.height);
    x += part.width + PART_GAP;
  }
  return size;
}
