// The project's state, polled while the page is visible.

import { ApiError, request } from "./api.js";
import { redraw } from "./dom.js";
import { recall, remember } from "./storage.js";

const BUSY_MS = 400;
const IDLE_MS = 1000;
const RETRY_MS = 1000;
const SLOW_MS = 2500; // a poll that takes longer is reported, but still waited for
const PATIENCE_MS = 20_000;

export const project = {
  state: null,
  nodes: new Map(),
  problem: null, // the `ApiError` of the last poll
  polls: 0, // counts the polls that were answered
  signedOut: !recall("token"),
  restarted: false, // the server has, since this page was loaded
};
let etag,
  timer,
  polling,
  offered, // a token that the server has yet to accept
  answeredAt,
  skew = 0;

/** Returns the time in seconds, by the server's clock. It stands still while the server does not answer. */
export function now() {
  return project.problem && answeredAt ? answeredAt : Date.now() / 1000 + skew;
}

/** All tabs share the stored token, so it is replaced only once the server has accepted the new one. */
export function signIn(token) {
  offered = token;
  Object.assign(project, { problem: null, signedOut: false });
  redraw();
  poll();
}

export function signOut() {
  remember("token", null);
  offered = etag = null;
  Object.assign(project, { state: null, problem: null, signedOut: true, restarted: false });
  redraw();
}

export async function poll() {
  clearTimeout(timer);
  if (polling || project.signedOut || document.hidden) return;
  polling = true;
  const token = offered ?? recall("token");
  const isCurrent = () => !project.signedOut && token === (offered ?? recall("token"));
  const slow = project.state && setTimeout(reportSilence, SLOW_MS);
  try {
    const answer = await request("state", { etag, token, patience: project.state && PATIENCE_MS });
    if (isCurrent()) {
      if (offered) remember("token", offered);
      offered = null;
      accept(answer);
    }
  } catch (problem) {
    if (isCurrent() && problem.status === 401) refused(problem, token);
    else if (isCurrent()) project.problem = problem;
  }
  clearTimeout(slow);
  polling = false;
  redraw();
  const busy = !project.state || project.state.live.length;
  timer = setTimeout(poll, project.problem ? RETRY_MS : busy ? BUSY_MS : IDLE_MS);
}

function reportSilence() {
  project.problem ??= new ApiError(0, "The server does not answer.");
  redraw();
}

/** After a token that was only offered, the next poll goes on with the stored one. */
function refused(problem, token) {
  const stored = recall("token");
  offered = null;
  if (stored && stored !== token) return;
  signOut();
  project.problem = token ? problem : null;
}

function accept({ data, headers }) {
  const difference = (Date.parse(headers.get("Date")) - Date.now()) / 1000;
  skew = Math.abs(difference) > 5 ? difference : 0; // the header is only good to a second or two
  project.problem = null;
  project.polls += 1;
  answeredAt = now();
  if (!data) return;
  project.restarted ||= !!project.state && project.state.started_at !== data.started_at;
  etag = headers.get("ETag");
  project.state = data;
  project.nodes = new Map(data.nodes.map((node) => [node.id, node]));
  for (const run of data.live) {
    for (const [id, progress] of Object.entries(run.nodes)) {
      const node = project.nodes.get(id);
      if (node && !node.live?.running) node.live = { ...progress, run };
    }
  }
}

document.addEventListener("visibilitychange", poll);
