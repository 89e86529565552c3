// Light or dark: as the system says, until the user chooses the other.

import { redraw } from "./dom.js";
import { iconButton } from "./parts.js";
import { recall, remember } from "./storage.js";

const system = matchMedia("(prefers-color-scheme: dark)");
const systemTheme = () => (system.matches ? "dark" : "light");

export function applyTheme() {
  document.documentElement.dataset.theme = recall("theme") ?? systemTheme();
}

export function themeButton() {
  const other = document.documentElement.dataset.theme === "dark" ? "light" : "dark";
  return iconButton(`Use the ${other} theme`, other === "dark" ? "moon" : "sun", () => {
    remember("theme", other === systemTheme() ? null : other);
    redraw();
  });
}

system.addEventListener("change", redraw);
