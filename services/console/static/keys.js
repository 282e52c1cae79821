// Keyboard shortcuts. None of them decides or changes anything.

import { href } from "./address.js";
import { h } from "./dom.js";
import { dialog, tableOf } from "./widgets.js";

export function listenToKeys(views, signal) {
  let previous;
  addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    // In a search box, Esc first clears the text.
    const leaves = event.target.matches("textarea, select, input") && !(event.target.type === "search" && event.target.value);
    if (event.key === "Escape" && leaves && !event.isComposing && !event.target.closest("dialog")) event.target.blur();
    if (event.target.closest("input:not([type=range]), textarea, select, dialog")) return;
    const view = previous === "g" && views.find(([, { key }]) => key === event.key);
    previous = event.key;
    if (view) location.hash = href(view[0]);
    else if (event.key === "/") document.querySelector("main [type=search], main textarea")?.focus();
    else if (event.key === "?") showKeys(views);
    else if (event.key === "j" || event.key === "k") step(event.key === "j" ? 1 : -1);
    else return;
    event.preventDefault();
  }, { signal });
}

function step(by) {
  const items = [...document.querySelectorAll("main [data-item]")];
  const at = items.findIndex((item) => item.contains(document.activeElement));
  items[at < 0 ? 0 : at + by]?.focus();
}

export function showKeys(views) {
  const keys = [
    ...views.map(([, { key, title }]) => [`g ${key}`, `Go to ${title}`]),
    ["/", "Search, or write"],
    ["j k", "Next and previous item"],
    ["← →", "Move through time, on the slider"],
    ["Esc", "Leave a text box, or close a dialog"],
  ];
  const caps = ([names]) => names.split(" ").map((name) => h("kbd", name));
  dialog("Keys", tableOf([["Keys", caps], ["What they do", ([, effect]) => effect]], keys)).classList.add("small");
}
