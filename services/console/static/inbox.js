// What waits for a person. A card that is settled stays in place while somebody is at it, so that no click meant for
// it can land on the next one.

import { sessionHref } from "./address.js";
import { getExactly, may } from "./api.js";
import { card } from "./decision.js";
import { h, show, sync } from "./dom.js";
import { when } from "./format.js";
import { keepFresh } from "./live.js";
import { signalButton } from "./signal.js";
import { exact } from "./text.js";
import { badge, empty, heading, panel, resumeButton, row, table } from "./widgets.js";

const LINGER_MS = 8000;
const SETTLED_CARDS = 100;
const DECIDABLE = ["approval", "outcome_unknown", "signal"];

export async function waiting(signal) {
  const [approvals, unknown, runs] = await Promise.all(["approvals", "uncertain-calls", "waiting-runs"].map((route) => getExactly(route, {}, signal)));
  const calls = [...unknown.items.map((call) => ({ ...call, unknown: true })), ...approvals.items];
  return { calls, runs: runs.items, more: Boolean(approvals.next || unknown.next || runs.next) };
}

const STOPPED = [
  ["Run", (run) => (may("auditor") ? h("a.id", { href: sessionHref(run.session_id, run.tenant_id) }, exact(run.id)) : h("span.id", exact(run.id))), "first"],
  ["Agent", (run) => exact(run.agent), "wide-only"],
  ["Why", (run) => badge(run.stalled && DECIDABLE.includes(run.detail) ? "decided" : run.detail, "warn")],
  ["Since", (run) => when(run.updated_at), "wide-only"],
  ["", (run) => may("approver") && remedy(run), "number"],
];

function remedy(run) {
  if (run.resumable) return resumeButton(run.id, run.tenant_id);
  return run.stalled ? h("span.quiet", "Its agent is not served here") : signalButton(run.id, run.tenant_id);
}

const isOf = ({ call }, run) => call.run_id === run.id && call.tenant_id === run.tenant_id;

export function inbox(view) {
  const [list, note, rows] = [h("div.stack"), h("div"), h("tbody")];
  const stopped = panel("Runs that wait for a signal, or to be resumed", table(STOPPED, rows));
  const cards = new Map();
  stopped.hidden = true;

  keepFresh(view, async () => {
    const began = performance.now();
    const { calls, runs: idle, more } = await waiting(view.signal);
    const open = new Map(calls.map((call) => [JSON.stringify([call.tenant_id, call.id]), call]));
    for (const [key, call] of open) {
      const old = cards.get(key);
      if (old && !(old.settledAt < began)) continue; // A call that was run again can be in doubt again.
      cards.set(key, card(call));
      if (old) old.element.replaceWith(cards.get(key).element);
      else list.append(cards.get(key).element);
    }
    for (const [key, each] of cards) {
      if (open.has(key)) continue;
      each.settle("No longer waiting");
      const run = idle.find((run) => isOf(each, run));
      each.offerResume(Boolean(run?.resumable));
      const inUse = each.resumable || each.element.matches(":focus-within") || list.matches(":hover");
      if (cards.size > open.size + SETTLED_CARDS || (!inUse && began - each.settledAt > LINGER_MS)) {
        each.element.remove();
        cards.delete(key);
      }
    }
    show(note, more ? "more" : !cards.size && !idle.length && "none", (which) => (which === "more"
      ? h("p.quiet", "More are waiting. They appear as these are decided.")
      : h("div.panel", empty("Nothing to decide", "Calls that need approval, and calls whose outcome is unknown, appear here."))));
    const runs = idle.filter((run) => ![...cards.values()].some((each) => each.resumable && isOf(each, run)));
    sync(rows, runs, (run) => JSON.stringify([run.tenant_id, run.id]), (run) => row(STOPPED, run));
    stopped.hidden = !runs.length && !stopped.matches(":focus-within");
  }, { on: /^(approval|tool|run|session)\./, every: may("auditor") ? 10 : 3 });

  return [heading("Inbox", !may("approver") && h("span.quiet", "This token can look, but not decide.")), list, note, stopped];
}
