// Lag, workers and stuck runs.

import { sessionHref } from "./address.js";
import { get, may } from "./api.js";
import { h, show } from "./dom.js";
import { count, plural, when } from "./format.js";
import { keepFresh } from "./live.js";
import { exact, prose } from "./text.js";
import { badge, empty, figure, heading, panel, resumeButton, tableOf } from "./widgets.js";

const LISTED = 100;

const text = (field) => (item) => exact(String(item[field] ?? "–"));
const number = (field) => (item) => (item[field] == null ? "unknown" : count(item[field]));
const health = (item) => (item.problem ? h("span.problem", prose(item.problem)) : item.lag ? badge("behind", "warn") : badge("up to date", "good"));
const PROGRESS = [["Position", number("position"), "number wide-only"], ["Lag", number("lag"), "number"], ["State", health, "number"]];

/** By kind: a title, columns, and what to say if there are none. */
const SECTIONS = {
  stuck_run: ["Stuck runs", [
    ["Run", (run) => h("a.id", { href: sessionHref(run.session_id, run.tenant_id) }, exact(run.id)), "first"],
    ["Agent", text("agent"), "wide-only"],
    ["Problem", (run) => badge(run.problem, "bad")],
    ["Since", (run) => when(run.updated_at), "wide-only"],
    ["", (run) => may("approver") && !["no_worker", "outcome_unknown"].includes(run.problem) && resumeButton(run.id, run.tenant_id), "number"],
  ]],
  worker: ["Workers", [
    ["Worker", text("id"), "wide-only"], ["Host", text("host")], ["Process", text("pid")], ["Agents", (each) => exact(each.agents.join(", "))],
  ], ["No worker is running", "Submitted runs wait until one starts: ", "annalis worker app.py:agent"]],
  projection: ["Projections", [["Name", text("name")], ...PROGRESS]],
  relay: ["Relay to NATS", [["Stream", text("stream")], ...PROGRESS], ["NATS is not in use", "To publish the log, set ", "ANNALIS_NATS"]],
  consumer: ["Consumers", [["Name", text("name")], ["Tenant", text("tenant_id"), "wide-only"], ["Instances", text("instances"), "number wide-only"],
    ["Dead letters", text("dead_letters"), "number"], ...PROGRESS.slice(1)]],
};

export function system(view) {
  const totals = h("div");
  const places = Object.fromEntries(Object.keys(SECTIONS).map((kind) => [kind, h("div")]));
  keepFresh(view, async () => {
    const status = await get("status", {}, view.signal);
    const problems = Object.values(status).flat().filter((each) => each.problem).length;
    show(totals, { ...status.store[0], problems, workers: status.worker.length }, summary);
    for (const [kind, [title, columns, none]] of Object.entries(SECTIONS)) {
      show(places[kind], (status[kind].length > 0 || Boolean(none)) && status[kind], (items) => panel(title,
        items.length ? tableOf(columns, items.slice(0, LISTED)) : empty(none[0], none[1], h("code", none[2])),
        items.length > LISTED && h("p.quiet", `and ${count(items.length - LISTED)} more`)));
    }
  }, { every: 5 });
  return [heading("System"), totals, ...Object.values(places)];
}

const summary = ({ url, position, generation, problems, workers }) => h("div.stack",
  h("div.figures.large",
    figure("Health", problems ? h("span.problem", plural(problems, "problem")) : "No problems"),
    figure("Log position", count(position)),
    figure("Workers", count(workers)),
    figure("Generation", count(generation))),
  h("p.quiet", "Store: ", h("code", exact(url))));
