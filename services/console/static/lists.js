// Sessions and runs: one page at a time, searched by the server.

import { href, remember, sessionHref } from "./address.js";
import { get, may, me } from "./api.js";
import { h, show, sync } from "./dom.js";
import { count, duration, when } from "./format.js";
import { keepFresh } from "./live.js";
import { exact } from "./text.js";
import { badge, button, empty, heading, isIdle, row, runStatus, searchBox, select, setIdle, table } from "./widgets.js";

const STATUSES = ["queued", "running", "suspended", "completed", "failed", "cancelled"];
const STEADY_MS = 1000;

const named = (field) => (item) => (item[field] ? exact(item[field]) : h("span.quiet", "–"));
const link = (text, target) => h("a.id", { href: target, "data-item": true }, exact(text));
const owners = () => [
  ["Agent", named("agent")],
  ["User", named("user_id"), "wide-only"],
  ...(me.tenant_id ? [] : [["Tenant", named("tenant_id"), "wide-only"]]),
];

export const sessions = (view) => list(view, "Sessions", [
  ["Session", (each) => [link(each.id, sessionHref(each.id, each.tenant_id)), each.forked_from && badge("fork")], "first"],
  ...owners(),
  ["Events", (each) => count(each.events), "number wide-only"],
  ["Active", (each) => when(each.updated_at), "number"],
]);

export const runs = (view) => list(view, "Runs", [
  ["Run", (run) => [link(run.id, sessionHref(run.session_id, run.tenant_id, { run: hasEnded(run) ? run.id : null })), run.parent_run_id && badge("child")], "first"],
  ["Status", runStatus],
  ["Session", (run) => h("span.id", exact(run.root_session_id)), "wide-only"],
  ...owners().map(([title, cell]) => [title, cell, "wide-only"]),
  ["Took", took, "number wide-only"],
  ["Started", (run) => when(run.created_at), "number"],
], STATUSES);

const hasEnded = (run) => STATUSES.indexOf(run.status) > 2;
const took = (run) => hasEnded(run) && duration((new Date(run.updated_at) - new Date(run.created_at)) / 1000);

function list(view, title, columns, statuses) {
  const noun = title.toLowerCase();
  const { search, status, tenant } = view.params;
  const filters = { search, status, tenant };
  const [body, nothing, place] = [h("tbody"), h("div"), h("span.quiet")];
  let [cursors, next, pointed] = [[], null, -Infinity];

  const turn = (to) => {
    [cursors, next, pointed] = [to, null, -Infinity];
    refresh(true);
  };
  const filter = (name) => (value) => {
    remember(Object.assign(filters, { [name]: value }));
    turn([]);
  };
  const newer = button("Newer", () => isIdle(newer) || turn(cursors.slice(0, -1)));
  const older = button("Older", () => next && turn([...cursors, next]));
  const pager = h("div.pager", { hidden: true }, place, newer, older);
  body.addEventListener("pointermove", () => (pointed = performance.now()));

  const refresh = keepFresh(view, async () => {
    if (performance.now() - pointed < STEADY_MS) return refresh(); // No row moves away from under a pointer that aims at it.
    const asked = cursors;
    const page = await get(noun, { ...filters, cursor: cursors.at(-1) }, view.signal);
    if (asked !== cursors) return;
    next = page.next;
    sync(body, page.items, (item) => JSON.stringify([item.tenant_id, item.id]), (item) => row(columns, item));
    show(nothing, !page.items.length && { filtered: Object.values(filters).some(Boolean) }, ({ filtered }) =>
      filtered
        ? empty(`No ${noun} match`, "Search looks for part of an id, a user or an agent. A tenant needs its whole name.")
        : empty(`No ${noun} yet`, "They appear here as they happen. ", may("user") && h("a", { href: href("chat") }, "Start a chat.")));
    setIdle(newer, !cursors.length);
    setIdle(older, !next);
    place.textContent = `Page ${cursors.length + 1}`;
    pager.hidden = !next && !cursors.length && !pager.contains(document.activeElement);
  }, { on: /^(run|session|message|cost)\./, every: may("auditor") ? 30 : 5, gap: 0.5 });

  return [
    heading(title,
      searchBox(`Search ${noun}`, search, filter("search")),
      !me.tenant_id && searchBox("Tenant", tenant, filter("tenant")),
      statuses && select("Status", [["", "Any status"], ...statuses.map((each) => [each, each])], status, filter("status"))),
    h("section.panel.listing", table(columns, body), nothing),
    pager,
  ];
}
