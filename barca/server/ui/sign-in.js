// The page for a browser that has no token, or one that the server refuses.

import { h } from "./dom.js";
import { refusal } from "./parts.js";
import { project, signIn } from "./project.js";

export function signInPage() {
  const onsubmit = (event) => {
    event.preventDefault();
    signIn(event.target.elements.token.value.trim().replace(/^.*#token=/, ""));
  };
  const field = { id: "token", type: "password", required: true, autocomplete: "current-password" };
  return h(
    "main.sign-in",
    h(
      "form",
      { onsubmit },
      h("img", { src: "ui/icon.svg", alt: "", width: 44, height: 44 }),
      h("h1", "Sign in to Barca"),
      h("p", "Open the link that ", h("code", "barca serve"), " printed when it started, or paste its token here."),
      project.problem && h("div", { role: "alert" }, refusal(project.problem)),
      h("label", { for: "token" }, "Token"),
      h("input", { ...field, pattern: "[ -~]+", mounted: (element) => element.focus() }),
      h("button.button.primary", "Sign in"),
    ),
  );
}
