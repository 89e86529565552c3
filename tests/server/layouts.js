// Lays out a long chain, a wide fan, and random graphs whose groups nest and read each other in
// circles. Returns the numbers of those that are unsound.
async () => {
  const { layOut } = await import("./ui/graph/layout.js");
  let seed = 1;
  const random = (below) => (seed = (seed * 48271) % 2147483647) % below;
  const graph = (size, inputs) =>
    Array.from({ length: size }, (_, n) => ({ id: `n${n}`, inputs: n ? inputs(n) : [] }));
  const cases = [
    [graph(1000, (n) => ["n0", `n${n - 1}`]), []],
    [graph(1000, () => ["n0"]), []],
  ];
  for (const size of [1, 2, 300, ...Array.from({ length: 60 }, () => 3 + random(30))]) {
    const nodes = graph(size, (n) => [...new Set(Array.from({ length: random(3) }, () => `n${random(n)}`))]);
    const groups = [0, 1, 2, 3].map((n) => ({
      id: `g${n}`,
      members: n === 3 ? ["g0"] : [],
      open: !!random(3),
    }));
    for (const node of nodes) groups[random(6)]?.members.push(node.id);
    cases.push([nodes, groups]);
  }
  return cases.flatMap(([nodes, groups], number) => {
    const { boxes, lines, width, height } = layOut(nodes, groups, (id) => groups[id[1]].open);
    const holds = (a, b) =>
      a.x <= b.x + 1 &&
      a.y <= b.y + 1 &&
      b.x + b.width <= a.x + a.width + 1 &&
      b.y + b.height <= a.y + a.height + 1;
    const apart = (a, b) => a.x + a.width <= b.x || a.y + a.height <= b.y;
    const within = (a, b) =>
      a.open && (b.inside ?? [b.id]).every((id) => a.inside.includes(id)) && holds(a, b);
    const fine = (a, b) => a === b || apart(a, b) || apart(b, a) || within(a, b) || within(b, a);
    const shown = boxes.filter((box) => !box.open).flatMap((box) => box.inside ?? [box.id]);
    const sound =
      shown.length === nodes.length &&
      !lines.some((line) => /NaN|undefined/.test(line.path)) &&
      boxes.every((a) => holds({ x: 0, y: 0, width, height }, a) && boxes.every((b) => fine(a, b)));
    return sound ? [] : [number];
  });
};
