// A node's partition keys as a grid. A strip summarises all of them, and only one page is rendered.

import { action, run } from "../actions.js";
import { query, request } from "../api.js";
import { h, memo, redraw } from "../dom.js";
import { number } from "../format.js";
import { icon } from "../icons.js";
import { LOOKS } from "../looks.js";
import { badge, chip, empty, iconButton, loaded, searchBox } from "../parts.js";
import { project } from "../project.js";
import { use } from "../resources.js";
import { Keys } from "./keys.js";
import { preview } from "./preview.js";
import { results } from "./results.js";

const PAGE = 300;
const NAMED_UP_TO = 48; // with up to this many keys, each shows its name
const TITLED_FROM = 10;
const STRETCHES = 100;
const SETTLE_MS = 150;
const STATES = {
  failed: LOOKS.failed,
  stale: LOOKS.stale,
  never_run: LOOKS.never_run,
  cached: LOOKS.cached,
  ran: { ...LOOKS.cached, name: "ran", label: "Ran" },
};

const [fresh, matching, summed] = [memo(), memo(), memo()];
let view, timer;

export function partitions(node) {
  view = fresh([node.id], () => ({ text: "", state: null, page: 0, chosen: null, shown: null }));
  const load = async (earlier) => {
    const { data } = await request(query("node/partitions", { id: node.id, known: earlier?.digest }));
    return new Keys(data, earlier);
  };
  return loaded(use(`partitions ${node.id}`, project.state.version, load), (keys) => {
    // The selected key is an index into the keys, which may have changed while another tab was open.
    if (view.digest !== keys.digest) Object.assign(view, { digest: keys.digest, chosen: null, shown: null });
    if (!keys.known) return empty("Its keys are not known yet", "They come from a node that has to run first.");
    if (!keys.length) return empty("It has no keys");
    const found = matching([keys, view.text, view.state], () => keys.matching(view.text, view.state));
    const page = Math.max(0, Math.min(view.page, Math.ceil(found.length / PAGE) - 1));
    const filter = (look) => {
      const pressed = view.state === look.name;
      const toggle = () => set({ state: pressed ? null : look.name, page: 0 });
      return (
        (keys.counts.has(look.name) || pressed) && chip(look, number(keys.counts.get(look.name) ?? 0), pressed, toggle)
      );
    };
    return [
      h(".chips", Object.values(STATES).map(filter)),
      keys.length > NAMED_UP_TO && searchBox("Search keys", view.text, (text) => set({ text, page: 0 })),
      found.length > PAGE && pager(keys, found, page),
      found.length ? grid(keys, found, page) : empty("No key matches"),
      view.chosen === null ? h("p.muted", "Choose a key to see its result.") : chosenKey(node, keys),
    ];
  });
}

function set(changes) {
  Object.assign(view, changes);
  redraw();
}

/** The selected key's result, fetched only once the user stops pressing the arrow keys. */
function choose(index) {
  set({ chosen: index });
  clearTimeout(timer);
  timer = setTimeout(() => set({ shown: view.chosen }), SETTLE_MS);
}

function pager(keys, found, page) {
  const [first, last] = [page * PAGE, Math.min(found.length, (page + 1) * PAGE)];
  const stretch = (place) => {
    const [from, to] = [place, place + 1].map((each) => Math.floor((each * found.length) / STRETCHES));
    const states = found.slice(from, to).map((index) => keys.states[index]);
    const worst = Object.values(STATES).find((look) => states.includes(look.name));
    const onclick = () => set({ page: Math.floor((from + states.indexOf(worst.name)) / PAGE) });
    return h("span", { class: worst.tone, title: `From ${keys.label(found[from])}: ${worst.label}`, onclick });
  };
  const share = (amount) => `${(100 * amount) / found.length}%`;
  return h(
    ".pager",
    h(
      ".strip",
      { "aria-hidden": true },
      summed([found], () => Array.from({ length: STRETCHES }, (_, place) => stretch(place))),
      h("i", { style: { left: share(first), width: share(last - first) } }),
    ),
    h(
      ".heading",
      h("span.muted.name", `${number(first + 1)} to ${number(last)} of ${number(found.length)}`),
      iconButton("Previous keys", "left", () => set({ page: page - 1 }), { disabled: !page }),
      iconButton("Next keys", "right", () => set({ page: page + 1 }), { disabled: last === found.length }),
    ),
  );
}

function grid(keys, found, page) {
  const shown = found.slice(page * PAGE, (page + 1) * PAGE);
  const named = found.length <= NAMED_UP_TO;
  const cell = (index, place) => {
    const [look, title] = [STATES[keys.states[index]], `${keys.label(index)}: ${STATES[keys.states[index]].label}`];
    const props = { id: `key-${place}`, role: "option", class: look.tone, title, "aria-label": title };
    const name =
      named &&
      h(
        "span.clipped",
        keys
          .parts(index)
          .map(([, value]) => value)
          .join(" · "),
      );
    return [
      !named && rowTitle(keys, index, shown[place - 1]),
      h(
        ".cell",
        { ...props, "aria-selected": index === view.chosen, onclick: () => choose(index) },
        icon(look.icon),
        name,
      ),
    ];
  };
  const onkeydown = (event) => {
    const [cells, from] = [[...event.currentTarget.querySelectorAll(".cell")], shown.indexOf(view.chosen)];
    const [up, down] = [-1, 1].map((way) => stepsToNextRow(cells, Math.max(from, 0), way));
    const steps = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: up, ArrowDown: down, PageUp: -PAGE, PageDown: PAGE };
    const step = { ...steps, Home: -Infinity, End: Infinity }[event.key];
    if (!step) return;
    event.preventDefault();
    const to = page * PAGE + (from < 0 && Math.abs(step) < PAGE ? 0 : Math.max(from, 0) + step);
    const place = Math.max(0, Math.min(found.length - 1, to));
    view.page = Math.floor(place / PAGE);
    choose(found[place]);
  };
  const active = shown.includes(view.chosen) && `key-${shown.indexOf(view.chosen)}`;
  const props = { role: "listbox", tabindex: 0, "aria-label": "Keys", "aria-activedescendant": active || null };
  return h(".cells", { ...props, class: named && "named", onkeydown }, shown.map(cell));
}

/** With several dimensions, the keys that differ only in the last are together under a title. */
function rowTitle(keys, index, previous) {
  const size = keys.axes.at(-1).keys.length;
  if (keys.axes.length < 2 || size < TITLED_FROM || Math.floor(index / size) === Math.floor(previous / size))
    return null;
  const title = keys
    .parts(index)
    .slice(0, -1)
    .map((part) => part.join("="));
  return h(".row-title.clipped", { "aria-hidden": true }, title.join(", "));
}

/** Past the page's first or last row, it is one key into the next page. */
function stepsToNextRow(cells, from, way) {
  const { offsetTop: top, offsetLeft: left } = cells[from];
  const next = (way > 0 ? cells.slice(from) : cells.slice(0, from).reverse()).find((each) => each.offsetTop !== top);
  if (!next) return way > 0 ? cells.length - from : -from - 1;
  const row = cells.filter((each) => each.offsetTop === next.offsetTop);
  return cells.indexOf(row.findLast((each) => each.offsetLeft <= left) ?? row[0]) - from;
}

function chosenKey(node, keys) {
  const label = keys.label(view.chosen);
  const partition = Object.fromEntries(keys.parts(view.chosen).map(([name, value]) => [name, [value]]));
  const refresh = keys.states[view.chosen] === "cached";
  const start = () => run(node, { chosen: { partition, size: 1 }, refresh });
  return h(
    ".chosen-key",
    h(
      ".heading",
      h("h3.name.mono", label),
      badge(STATES[keys.states[view.chosen]]),
      action(refresh ? "Refresh key" : "Run key", refresh ? "refresh" : "play", start, { class: "small" }),
    ),
    view.shown === view.chosen ? [preview(node, label), results(node, label, partition)] : loaded({}),
  );
}
