// What a run's steps print, as it arrives. It follows the end until the reader scrolls away.

import { query, request } from "../api.js";
import { h, memo, redraw } from "../dom.js";
import { number, plain, short, zone } from "../format.js";
import { loaded, searchBox } from "../parts.js";
import { project } from "../project.js";
import { use } from "../resources.js";

const KEPT = 100_000;
const SHOWN = 1000;
const LONGEST = 5000;

const [fresh, filtered] = [memo(), memo()];

export function logs(id, stamp) {
  return [progressBars(project.state.live.find((run) => run.run_id === id)), printed(id, stamp)];
}

/** The line that each running step is redrawing, of the whole run or of one node. */
export function progressBars(live, node) {
  const bars = Object.entries(live?.bars ?? {}).filter(([step]) => !node || step === node || step.startsWith(`${node}[`));
  const bar = ([step, line]) => h("div.clipped", { key: step, title: line }, h("span.muted", `${short(step)} `), line);
  return bars.length > 0 && h(".progress-bars", bars.map(bar));
}

function printed(id, stamp) {
  const view = fresh([id], () => ({ text: "", following: true, end: Infinity }));
  const load = async (earlier = { lines: [], next: 0, total: 0 }) => {
    const { data } = await request(query(`runs/${encodeURIComponent(id)}/logs`, { after: earlier.next }));
    const added = data.logs.map((line, index) => ({ ...line, place: earlier.total + index }));
    const lines = added.length ? earlier.lines.concat(added).slice(-KEPT) : earlier.lines;
    return { ...data, lines, logs: null, total: earlier.total + added.length };
  };
  return loaded(use(`logs ${id}`, stamp, load), ({ lines, total, dropped, status }) => {
    if (!lines.length) {
      const why = status === "running" ? "No line is printed yet." : "No step printed anything.";
      return h("p.muted", dropped ? "Its log was deleted by the retention limit." : why);
    }
    const found = filtered([lines, view.text, view.end], () => matching(lines, view));
    const onscroll = ({ target }) => {
      view.following = target.scrollHeight - target.scrollTop - target.clientHeight < 24;
      // Lines must not slide out from under someone who is reading them.
      const end = view.following ? Infinity : Math.min(view.end, Math.max(total, SHOWN));
      if (end !== view.end) redraw();
      view.end = end;
    };
    const updated = (element) => view.following && (element.scrollTop = element.scrollHeight);
    const search = (text) => {
      Object.assign(view, { text, following: true, end: Infinity });
      redraw();
    };
    const cut = found.length > SHOWN && `The last ${number(SHOWN)} of `;
    return [
      h(
        ".heading",
        searchBox("Search the log", view.text, search),
        h("span.muted", cut, `${number(view.text ? found.length : total)} line${found.length === 1 ? "" : "s"}`),
        h("span.muted.end", `Times are in ${zone(lines[0].ts)}`),
      ),
      h(
        ".log",
        { tabindex: 0, role: "log", "aria-live": "off", "aria-label": "Log", onscroll, updated },
        found.slice(-SHOWN).map(lineView),
      ),
    ];
  });
}

function matching(lines, { text, end }) {
  const wanted = text.toLowerCase();
  return lines.filter(
    (each) => each.place < end && (!wanted || `${each.node_id} ${each.line}`.toLowerCase().includes(wanted)),
  );
}

function lineView(entry) {
  const { place, node_id: step, stream, ts, line } = entry;
  return (entry.view ??= h(
    ".line",
    { key: place, class: stream === "stderr" && "stderr" },
    h("time", new Date(ts).toLocaleTimeString("en-GB")),
    h("span.step", { title: `${step ?? "barca"}, on ${stream}` }, short(step ?? "barca")),
    h("span.text", plain(line.length > LONGEST ? `${line.slice(0, LONGEST)}…` : line)),
  ));
}
