// Small parts that several views share.

import { path, post } from "./api.js";
import { h } from "./dom.js";
import { words } from "./format.js";
import { announce } from "./live.js";

const TONES = { completed: "good", running: "busy", suspended: "warn", failed: "bad" };

export const badge = (text, tone = TONES[text]) => h("span.badge", { "data-tone": tone }, words(text));
export const runStatus = (run) => [badge(run.status), run.detail && run.status !== "completed" && h("span.quiet.wide-only", words(run.detail))];
export const empty = (title, ...hint) => h("div.empty", h("strong", title), h("p", hint));
export const heading = (title, ...tools) => h("header.heading", h("h1", { tabindex: -1 }, title), h("div.tools", tools));
export const panel = (title, ...body) => h("section.panel", h("h2", title), body);
export const figure = (label, value) => h("div.figure", h("span", label), h("strong", value));
export const button = (label, onclick, kind = "") => h("button", { type: "button", class: kind, onclick }, label);

/** Unlike a disabled button, an idle one keeps the focus. */
export const setIdle = (control, idle) => control.setAttribute("aria-disabled", idle);
export const isIdle = (control) => control.getAttribute("aria-disabled") === "true";

export function toast(text) {
  const note = h("p.toast", { role: "alert" }, text);
  (document.querySelector("dialog[open]") ?? document.body).append(note);
  setTimeout(() => note.remove(), 8000);
}

/** A button that does `work` once at a time, and says why if that fails. */
export function action(label, work, kind) {
  const control = button(label, async () => {
    if (isIdle(control)) return;
    setIdle(control, true);
    try {
      await work();
    } catch (error) {
      toast(error.message);
    }
    setIdle(control, false);
  }, kind);
  return control;
}

export const resumeButton = (id, tenant) =>
  action("Resume run", () => post(path`runs/${id}/resume`, { tenant }).then(() => announce()));

export function select(label, options, chosen, change) {
  const choices = options.map(([value, text]) => h("option", { value, selected: value === chosen }, text));
  return h("select", { "aria-label": label, onchange: (event) => change(event.target.value) }, choices);
}

export function searchBox(label, value, change) {
  const oninput = (event) => change(event.target.value.trim());
  return h("input", { type: "search", "aria-label": label, placeholder: label, value, maxlength: 200, oninput });
}

/** Columns are `[title, cell, class]`. */
export const row = (columns, item) => h("tr", columns.map(([, cell, kind]) => h("td", { class: kind }, cell(item))));

export function table(columns, body) {
  const titles = columns.map(([title, , kind]) => h("th", { class: kind, scope: "col" }, title));
  return h("div.table", h("table", h("thead", h("tr", titles)), body));
}

export const tableOf = (columns, items) => table(columns, h("tbody", items.map((item) => row(columns, item))));

export function dialog(title, ...body) {
  const top = h("header", h("h2", title), button("Close", () => element.close()));
  const element = h("dialog", { "aria-label": title, onclose: () => element.remove() }, top, body);
  document.body.append(element);
  element.showModal();
  return element;
}
