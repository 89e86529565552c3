// Lays out one connected graph in layers, from left to right, after Sugiyama: rank the boxes, order
// each layer to cut crossings, then pull each box towards its neighbours.
//
// An edge that skips layers passes through a lane in each. The edges of one source share their
// lanes, so a source that everything reads costs one line and not hundreds.

const ORDERINGS = 16;
const PULLS = 6;
const LANE_GAP = 10;

/**
 * `boxes` are `{width, height}` and are given `x` and `y`. `edges` are `{from, to}` of those boxes,
 * and are given `via`: the straight stretches `[x1, x2, y]` of their lanes, and `exit` and `entry`,
 * the x at which they leave and reach a layer. A box whose `port` is "in" or "out" stays at that side.
 * `gap` is `{x, y}`. Returns the size.
 */
export function arrange(boxes, edges, gap) {
  const cells = new Map(boxes.map((box) => [box, cell(box.width, box.height)]));
  const ranks = rank(boxes, edges);
  let layers = [];
  for (const box of boxes) (layers[ranks.get(box)] ??= []).push(cells.get(box));
  const lanes = new Map();
  for (const edge of edges) {
    const [first, last] = [ranks.get(edge.from), ranks.get(edge.to)];
    let tail = cells.get(edge.from);
    for (let at = first + 1; at < last; at++) {
      if (!lanes.has(tail)) {
        lanes.set(tail, cell(0, 0));
        join(tail, lanes.get(tail));
        (layers[at] ??= []).push(lanes.get(tail));
      }
      tail = lanes.get(tail);
    }
    if (first < last) join(tail, cells.get(edge.to));
  }
  layers = order(layers.filter(Boolean));
  const height = spread(layers, gap.y);
  let x = 0;
  for (const layer of layers) {
    const right = x + layer.reduce((most, each) => Math.max(most, each.width), 0);
    for (const each of layer) Object.assign(each, { left: x, right });
    x = right + gap.x;
  }
  for (const [box, { left, right, y }] of cells) {
    Object.assign(box, { x: (left + right - box.width) / 2, y: y - box.height / 2 });
  }
  for (const edge of edges) {
    let tail = cells.get(edge.from);
    Object.assign(edge, { via: [], exit: tail.right, entry: cells.get(edge.to).left });
    for (let at = ranks.get(edge.from) + 1; at < ranks.get(edge.to); at++) {
      tail = lanes.get(tail);
      edge.via.push([tail.left, tail.right, tail.y]);
    }
  }
  return { width: x - gap.x, height };
}

function cell(width, height) {
  return { width, height, y: 0, place: 0, before: [], after: [] };
}

function join(from, to) {
  from.after.push(to);
  to.before.push(from);
}

/** Groups can form a dependency cycle though nodes cannot. Such a cycle is cut at its first box. */
function rank(boxes, edges) {
  const [inputs, outputs] = [Map.groupBy(edges, (edge) => edge.to), Map.groupBy(edges, (edge) => edge.from)];
  const waiting = new Map(boxes.map((box) => [box, inputs.get(box)?.length ?? 0]));
  const ready = boxes.filter((box) => !waiting.get(box));
  const ranks = new Map();
  for (let next = 0; ranks.size < boxes.length; next++) {
    const box = (ready[next] ??= boxes.find((each) => !ranks.has(each)));
    if (ranks.has(box)) continue;
    const above = (inputs.get(box) ?? []).map((edge) => ranks.get(edge.from) ?? -1);
    ranks.set(
      box,
      above.reduce((most, at) => Math.max(most, at + 1), 0),
    );
    for (const { to } of outputs.get(box) ?? []) {
      waiting.set(to, waiting.get(to) - 1);
      if (!waiting.get(to)) ready.push(to);
    }
  }
  for (const box of boxes.filter((each) => !each.port && !inputs.has(each) && outputs.has(each))) {
    ranks.set(
      box,
      outputs.get(box).reduce((least, edge) => Math.min(least, ranks.get(edge.to) - 1), Infinity),
    );
  }
  const last = boxes.reduce((most, box) => (box.port ? most : Math.max(most, ranks.get(box))), 0);
  for (const box of boxes) if (box.port === "out") ranks.set(box, last + 1);
  return ranks;
}

function mean(cells, name, otherwise) {
  return cells.length ? cells.reduce((sum, each) => sum + each[name], 0) / cells.length : otherwise;
}

/** Orders each layer. A sweep can make it worse, so the order whose edges slant least is kept. */
function order(layers) {
  const number = (layer) => layer.forEach((each, index) => (each.place = (index + 0.5) / layer.length));
  const slant = (each) => each.after.reduce((sum, next) => sum + Math.abs(next.place - each.place), 0);
  let best = { cost: Infinity };
  layers.forEach(number);
  for (let turn = 0; turn < ORDERINGS; turn++) {
    const cost = layers.flat().reduce((sum, each) => sum + slant(each), 0);
    if (cost < best.cost) best = { cost, layers: layers.map((layer) => [...layer]) };
    const side = turn % 2 ? "after" : "before";
    for (const layer of turn % 2 ? layers.toReversed() : layers) {
      for (const each of layer) {
        const near = turn < 2 ? each[side] : [...each.before, ...each.after];
        each.place = mean(near, "place", each.place);
      }
      number(layer.sort((a, b) => a.place - b.place));
    }
  }
  return best.layers;
}

function spread(layers, gap) {
  const pull = (layer, side) =>
    settle(
      layer,
      layer.map((each) => mean(each[side], "y", each.y)),
      gap,
    );
  for (const layer of layers) pull(layer, "before");
  for (let turn = 0; turn < PULLS; turn++) {
    for (const layer of layers.toReversed()) pull(layer, "after");
    for (const layer of layers) pull(layer, "before");
  }
  const cells = layers.flat();
  const top = cells.reduce((least, each) => Math.min(least, each.y - each.height / 2), Infinity);
  for (const each of cells) each.y = Math.round(each.y - top);
  return cells.reduce((most, each) => Math.max(most, each.y + each.height / 2), 0);
}

/** Places boxes as near to `wanted` as order and gaps allow. Those that would collide move together. */
function settle(layer, wanted, gap) {
  const [offsets, blocks] = [[], []];
  layer.forEach((each, index) => {
    const above = layer[index - 1];
    const between = above && (above.height + each.height) / 2 + (above.height || each.height ? gap : LANE_GAP);
    offsets.push(above ? offsets[index - 1] + between : 0);
    const block = { sum: wanted[index] - offsets[index], size: 1 };
    while (blocks.length && blocks.at(-1).sum / blocks.at(-1).size > block.sum / block.size) {
      const { sum, size } = blocks.pop();
      block.sum += sum;
      block.size += size;
    }
    blocks.push(block);
  });
  const starts = blocks.flatMap(({ sum, size }) => Array(size).fill(sum / size));
  layer.forEach((each, index) => (each.y = starts[index] + offsets[index]));
}
