// The frame around every page: navigation, what is running, and what is wrong with the server.

import { overlays } from "./actions.js";
import { assetsPage } from "./assets.js";
import { h, onRedraw, patch, redraw } from "./dom.js";
import { absolute, capital, count, runTitle } from "./format.js";
import { RUN_LOOKS } from "./looks.js";
import { badge, code, empty, iconButton, loaded, notice } from "./parts.js";
import { now, poll, project, signOut } from "./project.js";
import { dropUnused } from "./resources.js";
import { link, readRoute, route } from "./route.js";
import { runsPage } from "./runs/list.js";
import { runPage } from "./runs/run.js";
import { schedulesPage } from "./schedules.js";
import { signInPage } from "./sign-in.js";
import { applyTheme, themeButton } from "./theme.js";

const PAGES = new Map([
  ["assets", assetsPage],
  ["runs", ({ run }) => (run ? runPage(run) : runsPage())],
  ["schedules", schedulesPage],
]);

function frame() {
  const { state, problem } = project;
  const page = PAGES.get(route.page) ?? (() => empty("There is no such page"));
  return [
    header(state),
    state && h(".banners", { role: "alert" }, banners(state, problem)),
    h("main", { key: route.page }, state ? page(route.parameters) : h(".page", loaded({ error: problem }))),
    overlays(),
  ];
}

function header(state) {
  const tab = (page) => h("a", { href: link(page), "aria-current": page === route.page && "page" }, capital(page));
  return h(
    "header.top",
    h("img", { src: "ui/icon.svg", alt: "Barca", width: 26, height: 26 }),
    h("h1", state?.project ?? "Barca"),
    state && state.env !== "default" && h("span.tag", { title: "Environment" }, state.env),
    h("nav", { "aria-label": "Pages" }, [...PAGES.keys()].map(tab)),
    h(
      ".flags",
      state && !project.problem && activity(state.live.filter((run) => !run.ended)),
      state?.queue_paused && h("a", { href: link("runs") }, badge({ tone: "warn", icon: "pause" }, "Queue paused")),
      state?.read_only && badge({ tone: "idle", icon: "lock" }, "Read-only"),
    ),
    themeButton(),
    iconButton("Sign out", "leave", signOut),
  );
}

function activity(runs) {
  if (!runs.length) return null;
  const [only] = runs.length === 1 ? runs : [];
  const text = only ? runTitle(only) : count(runs.length, "run");
  return h("a.activity", { href: link("runs", { run: only?.run_id }) }, badge(RUN_LOOKS.running, h("span", text)));
}

function banners(state, problem) {
  const { error, load_errors: faults } = state;
  const lost = problem?.status ? problem.message : "The connection to the server is lost.";
  const dismiss = () => {
    project.restarted = false;
    redraw();
  };
  return [
    problem && notice("warn", "warning", lost, ` What you see is from ${absolute(now())}. Trying again…`),
    project.restarted &&
      !problem &&
      h(
        ".dismissible",
        notice("warn", "warning", "The server has restarted.", ` It is back since ${absolute(state.started_at)}.`),
        iconButton("Dismiss", "close", dismiss),
      ),
    error && notice("bad", "cross", "The project cannot be read.", code(`${error.error}\n${error.remediation}`)),
    faults.length > 0 &&
      notice(
        "bad",
        "cross",
        "Part of the project cannot be loaded.",
        " Its nodes, and those that read them, are left out.",
        code(faults.map((each) => each.error).join("\n")),
      ),
  ];
}

onRedraw(() => {
  applyTheme();
  document.title = [project.state?.project, "Barca"].filter(Boolean).join(" · ");
  document.body.classList.toggle("offline", !!project.problem);
  patch(document.getElementById("app"), project.signedOut ? signInPage() : frame());
  dropUnused();
});
readRoute();
poll();
