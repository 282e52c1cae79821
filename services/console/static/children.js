// The child runs of a session. Each has a session of its own, with the run's id.

import { sessionHref } from "./address.js";
import { h } from "./dom.js";
import { cost } from "./format.js";
import { exact } from "./text.js";
import { runStatus, tableOf } from "./widgets.js";

const COLUMNS = [
  ["Child run", ({ run }) => h("a", { href: sessionHref(run.id, run.tenant_id) }, exact(run.agent)), "first"],
  ["Status", ({ run }) => runStatus(run)],
  ["Id", ({ run }) => h("span.id", exact(run.id)), "wide-only"],
  ["Cost", (child) => cost(child.cost.known, child.cost.missing), "number"],
];

export const childRuns = (children) => h("section.panel.listing.children", { "aria-label": "Child runs" }, tableOf(COLUMNS, children));
