// The actions that change something: their confirmation, their request, and its outcome.

import { query, request } from "./api.js";
import { h, redraw } from "./dom.js";
import { dryRunView, needsConfirming } from "./dry-run.js";
import { capital, count, runTitle } from "./format.js";
import { button, iconButton, notice, runLink } from "./parts.js";
import { poll, project } from "./project.js";
import { expire } from "./resources.js";

const SHOWN_MS = 6000;
const questions = []; // the first is shown
const messages = new Set();
const sending = new Set();
let serial = 0;

/** A button that changes something. A read-only server has none. */
export function action(label, iconName, onclick, props = {}) {
  return (
    !project.state.read_only && button(label, iconName, firstClick(onclick), { disabled: !!project.problem, ...props })
  );
}

/** Ignores the second half of a double click, which may land on the button that undoes the first. */
function firstClick(onclick) {
  return (event) => (event.detail > 1 ? event.preventDefault() : onclick?.(event));
}

export async function post(path, { method = "POST", body } = {}) {
  const data = await send(path, { method, body }, showError);
  expire();
  poll();
  return data;
}

/** Resolves to the answer, or to null after an error or if the very same request is still being sent. */
async function send(path, options, onError) {
  const name = JSON.stringify([path, options]);
  if (sending.has(name)) return null;
  sending.add(name);
  try {
    return (await request(path, options)).data;
  } catch (error) {
    onError(error);
    return null;
  } finally {
    sending.delete(name);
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
    showError(error);
  }
}

/** Starts a run of a node, or of every asset. `chosen` is `{partition, size}`, and `params` has overrides. */
export function run(node, { refresh = false, chosen, params } = {}) {
  const isTask = node?.kind === "task";
  const body = {
    command: isTask ? "run" : "get",
    targets: node ? [node.id] : [],
    refresh: refresh ? [node.id] : [],
    partition: chosen?.partition,
    params,
  };
  const name = isTask ? `the task ${node.name}` : (node?.name ?? "all assets");
  const what = chosen ? `${count(chosen.size, "key")} of ${name}` : name;
  if (!refresh) return submit(body, { title: `Run ${what}?`, ask: chosen?.size > 1 });
  const text = "The cached result is ignored, and downstream nodes may become stale.";
  return submit(body, { title: `Compute ${what} again?`, text, verb: "Refresh", ask: true });
}

/**
 * Starts the run that `body` asks for, as `POST /runs` takes it. It first shows what would run, and waits for
 * an answer, if `ask` is set, the run is large or it has a task. With another `path`, give the run a `name`.
 */
export async function submit(body, question = {}) {
  const { path = "runs", name = runTitle({ command: body.command, target: body.targets?.join(",") }) } = question;
  const { title = `Start ${name}?`, text, verb = "Run", ask } = question;
  const onError = (error) => {
    const taking = { path, name, title, verb: "Take over and run", ask: true, text: `${capital(error.message)}.` };
    const takeOver = () => submit({ ...body, take_over: true }, taking);
    showError(error, error.remediation.includes("--take-over") && takeOver);
  };
  const waiting = say("busy", "spinner", `Planning: ${name}`);
  const report = await send(path, { method: "POST", body: { ...body, dry_run: true } }, onError);
  dismiss(waiting);
  if (!report) return;
  const start = async (choices) => {
    const accepted = await post(path, { body: choices?.has("prune") ? { ...body, prune: true } : body });
    if (!accepted) return;
    const queued = accepted.status === "pending";
    const how = queued ? `Queued at position ${accepted.position}` : "Started";
    const view = h("p", runLink(accepted.run_id, "View the run"));
    const message = say("busy", queued ? "clock" : "play", `${how}: ${name}`, view);
    setTimeout(() => dismiss(message), SHOWN_MS);
  };
  const hasTask = report.steps.some((step) => step.kind === "task" && step.action !== "cached");
  if (!(ask || hasTask || needsConfirming(report))) return start();
  const warnings = [text, hasTask && "A task is never cached, so its side effects happen again."];
  confirm(title, [warnings.map((each) => each && h("p", each)), dryRunView(report)], verb, start);
}

export function cancel(id, title) {
  const proceed = () => post(`runs/${encodeURIComponent(id)}`, { method: "DELETE" });
  confirm(`Cancel ${title}?`, h("p", "The assets that have finished stay cached."), "Cancel the run", proceed);
}

/** `proceed` gets the `FormData` of any fields in `content`. */
function confirm(title, content, verb, proceed) {
  questions.push({ key: ++serial, title, content, verb, proceed });
  redraw();
}

/** Shows an error until it is dismissed. `takeOver` is a function, if taking over a sink would get past it. */
function showError({ message, remediation }, takeOver) {
  const onclick = () => {
    dismiss(shown);
    takeOver();
  };
  const offer = takeOver && h("p", action("Take over", null, onclick, { class: "small" }));
  const shown = say("bad", "cross", capital(message), remediation && h("p", remediation), offer);
}

function say(tone, ...content) {
  const message = { key: ++serial, tone, content };
  messages.add(message);
  redraw();
  return message;
}

function dismiss(message) {
  messages.delete(message);
  redraw();
}

addEventListener("hashchange", () => messages.forEach(dismiss));

export function overlays() {
  const toast = (message) =>
    h(
      ".toast",
      { key: message.key },
      notice(message.tone, ...message.content),
      iconButton("Dismiss", "close", () => dismiss(message)),
    );
  return [h(".toasts", { role: "status" }, [...messages].map(toast)), questions.length > 0 && dialog(questions[0])];
}

function dialog({ key, title, content, verb, proceed }) {
  const onclose = ({ target }) => {
    questions.shift();
    if (target.returnValue === "yes") proceed(new FormData(target.querySelector("form")));
    redraw();
  };
  const answer = (value) => firstClick((event) => event.target.closest("dialog").close(value));
  return h(
    "dialog.dialog",
    { key, "aria-labelledby": "question", mounted: (element) => element.showModal(), onclose },
    h("h2", { id: "question" }, title),
    h("form", { onsubmit: (event) => event.preventDefault() }, content),
    h(
      ".buttons",
      button("Go back", null, answer("no"), { autofocus: true }),
      button(verb, null, answer("yes"), { class: "primary" }),
    ),
  );
}
