// The project's state, polled while the page is visible.

import { request } from "./api.js";
import { redraw } from "./dom.js";
import { recall, remember } from "./storage.js";

const BUSY_MS = 400;
const IDLE_MS = 1000;
const RETRY_MS = 2000;

export const project = {
  state: null,
  nodes: new Map(),
  problem: null, // the `ApiError` of the last poll
  polls: 0, // counts the polls that were answered
  signedOut: !recall("token"),
};
let etag,
  timer,
  polling,
  skew = 0;

/** Returns the time in seconds, by the server's clock. */
export function now() {
  return Date.now() / 1000 + skew;
}

export function signIn(token) {
  remember("token", token);
  Object.assign(project, { state: null, problem: null, signedOut: !token });
  etag = null;
  redraw();
  poll();
}

export async function poll() {
  clearTimeout(timer);
  if (polling || project.signedOut || document.hidden) return;
  polling = true;
  const token = recall("token");
  try {
    const answer = await request("state", { etag });
    if (!project.signedOut) accept(answer);
  } catch (problem) {
    if (token === recall("token")) Object.assign(project, { problem, signedOut: problem.status === 401 });
  }
  polling = false;
  redraw();
  const busy = !project.state || project.state.live.length;
  timer = setTimeout(poll, project.problem ? RETRY_MS : busy ? BUSY_MS : IDLE_MS);
}

function accept({ data, headers }) {
  const difference = (Date.parse(headers.get("Date")) - Date.now()) / 1000;
  skew = Math.abs(difference) > 5 ? difference : 0; // the header is only good to a second or two
  project.problem = null;
  project.polls += 1;
  if (!data) return;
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
