import { token } from "./api.js";
import { h } from "./dom.js";

export function signInForm(problem, enter) {
  const field = h("input", { type: "password", required: true, autocomplete: "off", pattern: "\\s*[!-~]+\\s*" });
  const onsubmit = (event) => {
    event.preventDefault();
    token.set(field.value.trim());
    enter();
  };
  return h("main.sign-in", h("form.panel", { onsubmit },
    h("h1.brand", h("img", { src: "console/icon.svg", alt: "" }), "Annalis"),
    h("p.quiet", "Open the link that ", h("code", "annalis serve"), " printed, or paste a token. It stays in this tab only."),
    h("label", "Token", field),
    problem && h("p.problem", { role: "alert" }, problem),
    h("button.primary", "Sign in"),
  ));
}
