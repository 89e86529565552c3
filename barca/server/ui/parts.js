// Pieces that several views are made of.

import { h } from "./dom.js";
import { absolute, capital, plain, relative } from "./format.js";
import { icon } from "./icons.js";
import { link } from "./route.js";

export function badge(look, text = look.label) {
  return h("span.badge", { class: look.tone }, icon(look.icon), text);
}

export function button(label, iconName, onclick, props = {}) {
  return h("button.button", { type: "button", onclick, ...props }, iconName && icon(iconName), label);
}

export function iconButton(label, iconName, onclick, props = {}) {
  return h(
    "button.icon-button",
    { type: "button", title: label, "aria-label": label, onclick, ...props },
    icon(iconName),
  );
}

export function searchBox(label, value, oninput, props = {}) {
  const field = { type: "search", placeholder: label, "aria-label": label, spellcheck: "false", value, ...props };
  return h("label.search", icon("search"), h("input", { ...field, oninput: (event) => oninput(event.target.value) }));
}

/** A count that filters by its state when pressed. */
export function chip(look, amount, pressed, onclick) {
  const props = { key: look.name, type: "button", class: look.tone, "aria-pressed": pressed, onclick };
  return h("button.chip", props, icon(look.icon), h("b", amount), " ", look.label);
}

export function progress(done, total) {
  return h("span.progress", h("span", { style: { width: `${(100 * done) / Math.max(total, 1)}%` } }));
}

export function time(moment) {
  return moment ? h("time", { title: absolute(moment) }, relative(moment)) : "";
}

/** A time with its date, clock and zone. */
export function timestamp(moment) {
  return moment ? h("time", { title: relative(moment) }, absolute(moment)) : "";
}

export function runLink(id, text = id) {
  return id ? h("a", { class: text === id && "mono", href: link("runs", { run: id }) }, text) : "";
}

/** `rows` are `{key, cells}`. After a heading, `#` aligns the column right and `~` drops it in a narrow window. */
export function table(headings, rows) {
  const marks = headings.map((heading) => [heading.includes("#") && "numeric", heading.includes("~") && "minor"]);
  return h(
    ".table",
    h(
      "table",
      h(
        "thead",
        h(
          "tr",
          headings.map((text, i) => h("th", { scope: "col", class: marks[i] }, text.replace(/[#~]+$/, ""))),
        ),
      ),
      h(
        "tbody",
        rows.map(({ cells, ...props }) =>
          h(
            "tr",
            props,
            cells.map((cell, i) => h("td", { class: marks[i] }, cell)),
          ),
        ),
      ),
    ),
  );
}

/** `[name, value]` pairs. Those with no value are left out. */
export function facts(pairs) {
  const given = pairs.filter(([, value]) => (Array.isArray(value) ? value.length : value));
  return h(
    "dl.facts",
    given.map(([name, value]) => h("div", { key: name }, h("dt", name), h("dd", value))),
  );
}

export function section(title, ...content) {
  return h("section.section", { key: title }, h("h3", title), content);
}

export function empty(title, ...advice) {
  return h(".empty", h("strong", title), h("p", advice));
}

export function notice(tone, iconName, title, ...content) {
  return h(".notice", { class: tone }, icon(iconName), h("div", h("strong", title), content));
}

export function refusal({ message, remediation }) {
  return notice("bad", "cross", capital(message), remediation && h("p", remediation));
}

export function code(text, kind) {
  return h("pre.code", { tabindex: 0, class: kind }, plain(text));
}

export function failureNotice(title, { key, error, traceback, created_at: moment, run_id: run }) {
  return notice(
    "bad",
    "cross",
    title,
    h("p.message", plain(error)),
    traceback && code(traceback, "unwrapped"),
    h("p.muted", key && `${key} · `, timestamp(moment), run && " · run ", runLink(run)),
  );
}

/** Draws a resource with `view` once it has loaded. */
export function loaded({ data, error }, view) {
  if (data && !error?.status) return view(data);
  return error ? refusal(error) : h(".loading", icon("spinner"), "Loading");
}
