// Numbers, times and names as people read them.

import { now, project } from "./project.js";

const DATE_AND_TIME = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "long" });

export const number = (value) => value.toLocaleString("en-US");
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);

export function duration(seconds) {
  if (seconds == null) return "";
  if (seconds < 0.9995)
    return seconds > 0 && seconds < 0.001 ? "<1 ms" : `${Math.round(Math.max(seconds, 0) * 1000)} ms`;
  if (seconds < 59.5) return `${Number(seconds.toFixed(seconds < 10 ? 1 : 0))} s`;
  const whole = Math.round(seconds);
  const [large, small, size] = whole < 3600 ? ["min", "s", 1] : ["h", "min", 60];
  const rest = Math.floor(whole / size) % 60;
  return `${Math.floor(whole / size / 60)} ${large}${rest ? ` ${rest} ${small}` : ""}`;
}

/** Formats the duration of something that is still running, in whole seconds. */
export const wholeSeconds = (seconds) => duration(Math.max(1, Math.floor(seconds)));
export const elapsed = (since) => wholeSeconds(now() - since);

export function bytes(size) {
  if (size == null) return "";
  const power = Math.min(4, Math.floor(Math.log10(Math.max(size, 1)) / 3));
  return `${Number((size / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

/** Returns seconds since the epoch, given those or a UTC time with or without its zone. */
export function seconds(time) {
  if (typeof time === "number") return time;
  return Date.parse(/(Z|[+-]\d\d:\d\d)$/.test(time) ? time : `${time.replace(" ", "T")}Z`) / 1000;
}

export function relative(time) {
  const ahead = seconds(time) - now();
  const size = Math.abs(ahead);
  if (size < 60 && ahead < 1) return "just now";
  const [unit, length] = [
    ["d", 86400],
    ["h", 3600],
    ["min", 60],
    ["s", 1],
  ].find(([, each]) => size >= each);
  const amount = `${Math.floor(size / length)} ${unit}`;
  return ahead > 0 ? `in ${amount}` : `${amount} ago`;
}

export function absolute(time) {
  return DATE_AND_TIME.format(seconds(time) * 1000);
}

/** The short name of the browser's time zone at that time. */
export function zone(time) {
  return DATE_AND_TIME.formatToParts(seconds(time) * 1000).find(({ type }) => type === "timeZoneName").value;
}

/** A node's or a step's id without its file. */
export function short(id) {
  return project.nodes.get(id)?.name ?? id.replace(/^.*?\.py:/s, "");
}

export function runTitle({ command, target }) {
  return target ? `${command} ${target.split(",").map(short).join(", ")}` : `${command} all assets`;
}

/** Removes a terminal's colour codes. */
export function plain(text) {
  return text.replace(/\x1b\[[0-9;?]*[A-Za-z]/g, "");
}
