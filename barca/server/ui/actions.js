// The actions that change something: their confirmation, their request, and its outcome.

import { query, request } from "./api.js";
import { h, redraw } from "./dom.js";
import { capital, runTitle } from "./format.js";
import { button, iconButton, notice, runLink } from "./parts.js";
import { poll, project } from "./project.js";
import { expire } from "./resources.js";

const SHOWN_MS = 6000;
let question = null;
let message = null;
let sending = false;

/** A button that changes something. A read-only server has none. */
export function action(label, iconName, onclick, props = {}) {
  return !project.state.read_only && button(label, iconName, onclick, { disabled: !!project.problem, ...props });
}

export async function post(path, { method = "POST", body } = {}) {
  if (sending) return null; // the second half of a double click
  sending = true;
  try {
    return (await request(path, { method, body })).data;
  } catch (error) {
    say("bad", "cross", capital(error.message), error.remediation && h("p", error.remediation));
    return null;
  } finally {
    sending = false;
    expire();
    poll();
  }
}

/** Saves an artifact. A plain link would not do, since it cannot carry the token. */
export async function download(node, key, path) {
  try {
    const { data } = await request(query("artifact", { node: node.id, key, path }), { file: true });
    const name = [node.name, key].filter(Boolean).join("_") + path.slice(path.lastIndexOf("."));
    const link = Object.assign(document.createElement("a"), { href: URL.createObjectURL(data), download: name });
    link.click();
    setTimeout(() => URL.revokeObjectURL(link.href), SHOWN_MS);
  } catch (error) {
    say("bad", "cross", capital(error.message));
  }
}

/** Starts a run of a node, or of every asset. `partition` is `{dimension: [key]}`, and `params` has overrides. */
export function run(node, { refresh = false, partition, params } = {}) {
  const body = { command: node?.kind === "task" ? "run" : "get", targets: node ? [node.id] : [] };
  if (refresh) body.refresh = [node.id];
  if (partition) body.partition = partition;
  if (params) body.params = params;
  const start = async () => {
    const accepted = await post("runs", { body });
    if (!accepted) return;
    const title = runTitle({ command: body.command, target: node?.id });
    const queued = accepted.status === "pending";
    const how = queued ? `Queued at position ${accepted.position}` : "Started";
    say("busy", queued ? "clock" : "play", `${how}: ${title}`, h("p", runLink(accepted.run_id, "View the run")));
  };
  if (node?.kind === "task") {
    confirm(`Run the task ${node.name}?`, "A task is never cached, so its side effects happen again.", "Run", start);
  } else if (refresh) {
    const what = partition ? `this key of ${node.name}` : node.name;
    confirm(
      `Compute ${what} again?`,
      "The cached result is ignored, and downstream nodes may become stale.",
      "Refresh",
      start,
    );
  } else {
    start();
  }
}

export function cancel(id, title) {
  const send = () => post(`runs/${encodeURIComponent(id)}`, { method: "DELETE" });
  confirm(`Cancel ${title}?`, "The steps that have finished stay cached.", "Cancel the run", send);
}

function confirm(title, text, verb, proceed) {
  question = { title, text, verb, proceed };
  redraw();
}

function say(tone, ...content) {
  const mine = (message = { tone, content });
  if (tone !== "bad") setTimeout(() => message === mine && dismiss(), SHOWN_MS);
  redraw();
}

function dismiss() {
  message = null;
  redraw();
}

addEventListener("hashchange", dismiss);

export function overlays() {
  return [
    h(
      ".toasts",
      { role: "status" },
      message && h(".toast", notice(message.tone, ...message.content), iconButton("Dismiss", "close", dismiss)),
    ),
    question && dialog(question),
  ];
}

function dialog({ title, text, verb, proceed }) {
  const onclose = ({ target }) => {
    question = null;
    if (target.returnValue === "yes") proceed();
    redraw();
  };
  const answer = (value) => (event) => event.target.closest("dialog").close(value);
  return h(
    "dialog.dialog",
    { "aria-labelledby": "question", mounted: (element) => element.showModal(), onclose },
    h("h2", { id: "question" }, title),
    h("p", text),
    h(".buttons", button("Go back", null, answer("no")), button(verb, null, answer("yes"), { class: "primary" })),
  );
}
