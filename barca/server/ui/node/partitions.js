// A node's partition keys as a grid. A strip summarises all of them, and only one page is rendered.
// The page's address has the filters and the chosen key. The keys that are filtered or marked can be run together.

import { action, run } from "../actions.js";
import { query, request } from "../api.js";
import { h, memo, redraw } from "../dom.js";
import { count, number } from "../format.js";
import { icon } from "../icons.js";
import { LOOKS } from "../looks.js";
import { badge, button, chip, empty, iconButton, loaded, searchBox } from "../parts.js";
import { project } from "../project.js";
import { use } from "../resources.js";
import { change, route } from "../route.js";
import { Keys } from "./keys.js";
import { preview } from "./preview.js";
import { results } from "./results.js";

const PAGE = 300;
const NAMED_UP_TO = 48; // with up to this many keys, each shows its name
const TITLED_FROM = 10;
const STRETCHES = 100;
const SETTLE_MS = 150;
const HINT = "Choose a key to see its result. To run several, filter them, or mark them with Shift or Ctrl.";
const STATES = {
  failed: LOOKS.failed,
  check_failed: LOOKS.check_failed,
  not_ready: LOOKS.not_ready,
  blocked: LOOKS.blocked,
  stale: LOOKS.stale,
  never_run: LOOKS.never_run,
  cached: LOOKS.cached,
  ran: { ...LOOKS.cached, name: "ran", label: "Ran" },
};

const [fresh, addressed, matching, summed] = [memo(), memo(), memo(), memo()];
let view, timer;

export function partitions(node) {
  const load = async (earlier) => {
    const { data } = await request(query("node/partitions", { id: node.id, known: earlier?.digest }));
    return new Keys(data, earlier);
  };
  return loaded(use(`partitions ${node.id}`, project.state.version, load), (keys) => {
    if (!keys.known) return empty("Its keys are not known yet", "They come from a node that has to run first.");
    if (!keys.length) return empty("It has no keys");
    // `chosen` and `marked` are indexes, which mean other keys once the keys change.
    view = fresh([node.id, keys.digest], () => ({ page: 0, chosen: -1, marked: new Set() }));
    const { key, find = "", show } = route.parameters;
    const states = show?.split(",") ?? [];
    const ranges = keys.axes.map(({ name }) => [route.parameters[`from.${name}`], route.parameters[`to.${name}`]]);
    const filters = [find, show, ...ranges.flat()];
    const found = matching([keys, ...filters], () => keys.matching(find, states, ranges));
    const index = addressed([view, key], () => {
      view.chosen = key ? keys.indexOf(key) : -1;
      if (found.includes(view.chosen)) view.page = Math.floor(found.indexOf(view.chosen) / PAGE);
      return view.chosen;
    });
    const page = Math.max(0, Math.min(view.page, Math.ceil(found.length / PAGE) - 1));
    return [
      stateFilters(keys, states),
      (keys.length > NAMED_UP_TO || find || ranges.flat().some(Boolean)) &&
        h(
          ".key-filters",
          searchBox("Search keys", find, (text) => filter({ find: text })),
          keys.axes.map(rangeFields),
        ),
      backfill(node, keys, filters.some(Boolean) ? found : []),
      found.length > PAGE && pager(keys, found, page),
      found.length ? grid(keys, found, page) : empty("No key matches"),
      view.chosen >= 0
        ? chosenKey(node, keys, view.chosen === index)
        : h("p.muted", key && `There is no key ${key}. `, HINT),
    ];
  });
}

function set(changes) {
  Object.assign(view, changes);
  redraw();
}

function filter(parameters) {
  view.page = 0;
  change(parameters, { replace: true });
}

/** The key's address is set, and its result fetched, only once the user stops pressing the arrow keys. */
function choose(keys, index) {
  const { node } = route.parameters;
  const settle = () => route.parameters.node === node && change({ key: keys.label(index) }, { replace: true });
  set({ chosen: index });
  clearTimeout(timer);
  timer = setTimeout(settle, SETTLE_MS);
}

function toggleMark(index) {
  if (!view.marked.size && view.chosen >= 0 && view.chosen !== index) view.marked.add(view.chosen);
  view.marked.delete(index) || view.marked.add(index);
}

/** Marks the keys that are shown from the chosen one to `index`. */
function markUpTo(found, index) {
  const ends = [found.indexOf(view.chosen), found.indexOf(index)].filter((place) => place >= 0);
  for (const each of found.slice(Math.min(...ends), Math.max(...ends) + 1)) view.marked.add(each);
}

function stateFilters(keys, states) {
  const one = (look) => {
    const [pressed, amount] = [states.includes(look.name), keys.counts.get(look.name) ?? 0];
    const next = pressed ? states.filter((each) => each !== look.name) : [...states, look.name];
    return (amount > 0 || pressed) && chip(look, number(amount), pressed, () => filter({ show: next.join() }));
  };
  return h(".chips", Object.values(STATES).map(one));
}

function rangeFields({ name, keys }) {
  const field = (end, placeholder) =>
    h("input.mono", {
      "aria-label": `${name} ${end}`,
      placeholder,
      spellcheck: "false",
      value: route.parameters[`${end}.${name}`] ?? "",
      oninput: ({ target }) => filter({ [`${end}.${name}`]: target.value }),
    });
  return h(".range", { key: name }, h("span.clipped", name), field("from", keys[0]), "to", field("to", keys.at(-1)));
}

/** Offers to run the marked keys, or else those that the filters leave. */
function backfill(node, keys, filtered) {
  const size = view.marked.size || filtered.length;
  const indexes = () => (view.marked.size ? [...view.marked] : filtered);
  return h(
    ".heading.backfill",
    h("span.name", { role: "status" }, `${count(size || keys.length, "key")}${view.marked.size ? " marked" : ""}`),
    view.marked.size > 0 && button("Clear", null, () => set({ marked: new Set() }), { class: "small" }),
    size > 0 && runButtons(node, keys, indexes, "these keys"),
  );
}

/** A key that is cached needs a refresh, even if its last refresh failed. */
function runButtons(node, keys, indexes, what, due = true) {
  const start = (refresh) => () => {
    const chosen = indexes();
    run(node, { chosen: { partition: keys.partition(chosen), size: chosen.length }, refresh });
  };
  return [
    due && action(`Run ${what}`, "play", start(false), { class: "small", title: "Compute what is not up to date" }),
    node.kind === "asset" &&
      action(`Refresh ${what}`, "refresh", start(true), { class: "small", title: "Compute again, even if cached" }),
  ];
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
    const marks = [look.tone, view.marked.has(index) && "marked", index === view.chosen && "active"];
    const props = { id: `key-${place}`, role: "option", class: marks, title, "aria-label": title };
    const onclick = (event) => {
      if (event.shiftKey) markUpTo(found, index);
      else if (event.ctrlKey || event.metaKey) toggleMark(index);
      else view.marked.clear();
      choose(keys, index);
    };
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
        { ...props, "aria-selected": index === view.chosen || view.marked.has(index), onclick },
        icon(look.icon),
        name,
      ),
    ];
  };
  const onkeydown = (event) => {
    if (event.key === " " && view.chosen >= 0) {
      event.preventDefault();
      view.marked.delete(view.chosen) || view.marked.add(view.chosen);
      return redraw();
    }
    const [cells, from] = [[...event.currentTarget.querySelectorAll(".cell")], shown.indexOf(view.chosen)];
    const [up, down] = [-1, 1].map((way) => stepsToNextRow(cells, Math.max(from, 0), way));
    const steps = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: up, ArrowDown: down, PageUp: -PAGE, PageDown: PAGE };
    const step = { ...steps, Home: -Infinity, End: Infinity }[event.key];
    if (!step) return;
    event.preventDefault();
    const to = page * PAGE + (from < 0 && Math.abs(step) < PAGE ? 0 : Math.max(from, 0) + step);
    const place = Math.max(0, Math.min(found.length - 1, to));
    view.page = Math.floor(place / PAGE);
    if (event.shiftKey) markUpTo(found, found[place]);
    choose(keys, found[place]);
  };
  const active = shown.includes(view.chosen) && `key-${shown.indexOf(view.chosen)}`;
  const props = { role: "listbox", tabindex: 0, "aria-label": "Keys", "aria-activedescendant": active || null };
  return h(".cells", { ...props, "aria-multiselectable": "true", class: named && "named", onkeydown }, shown.map(cell));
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

function chosenKey(node, keys, settled) {
  const [index, label] = [view.chosen, keys.label(view.chosen)];
  const partition = Object.fromEntries(keys.parts(index).map(([name, value]) => [name, [value]]));
  return h(
    ".chosen-key",
    h(
      ".heading",
      h("h3.name.mono", label),
      badge(STATES[keys.states[index]]),
      runButtons(node, keys, () => [index], "key", keys.states[index] !== "cached"),
    ),
    settled ? [preview(node, label), results(node, label, partition)] : loaded({}),
  );
}
