// The current view is kept in the URL's fragment, such as `#/assets?node=…`, so that any view has a link.

import { query } from "./api.js";
import { redraw } from "./dom.js";
import { signIn } from "./project.js";

export const route = { page: "", parameters: {} };

export function link(page, parameters = {}) {
  return query(`#/${page}`, parameters);
}

/** Changes some of this page's parameters. With `replace`, Back does not undo it. */
export function change(parameters, { replace = false } = {}) {
  const target = link(route.page, { ...route.parameters, ...parameters });
  history[replace ? "replaceState" : "pushState"](null, "", target);
  readRoute();
}

export function readRoute() {
  const token = /^#token=([^&]*)/.exec(location.hash);
  if (token) {
    history.replaceState(null, "", location.pathname + location.search);
    signIn(new URLSearchParams(token[0].slice(1).replaceAll("+", "%2B")).get("token"));
  }
  const [, page, search] = /^#\/([^?]*)\??(.*)/.exec(location.hash) ?? [];
  route.page = page || "assets";
  route.parameters = Object.fromEntries(new URLSearchParams(search));
  redraw();
}

addEventListener("hashchange", readRoute);
