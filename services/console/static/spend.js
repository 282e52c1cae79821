// What was spent, by day, model and tenant, and how much of each budget is left.

import { remember } from "./address.js";
import { get, me } from "./api.js";
import { bars, columns, meter } from "./charts.js";
import { h, show } from "./dom.js";
import { cost, count, money } from "./format.js";
import { keepFresh } from "./live.js";
import { exact } from "./text.js";
import { badge, empty, figure, heading, panel, searchBox, select } from "./widgets.js";

const RANGES = ["7", "30", "90"];

export function spend(view) {
  const filters = { days: RANGES.includes(view.params.days) ? view.params.days : "30", tenant: view.params.tenant };
  const [totals, daily, shares, budgets] = [h("div"), h("div"), h("div"), h("div")];
  const filter = (name) => (value) => {
    remember(Object.assign(filters, { [name]: value }));
    refresh(true);
  };
  const refresh = keepFresh(view, async () => {
    const { tenant, days: length } = filters;
    const days = Array.from({ length }, (_, i) => new Date(Date.now() - (length - 1 - i) * 86_400_000).toISOString().slice(0, 10));
    const by = (...group_by) => get("costs", { tenant, group_by, since: `${days[0]}T00:00:00Z` }, view.signal);
    const [byDay, byModel, byTenant, limits] = await Promise.all([
      by("day", "model"), by("model"), by("tenant"), !me.user_id && get("budgets", { tenant }, view.signal),
    ]);
    const currencies = Object.keys(byDay.by_currency).sort();
    show(totals, byModel, summary);
    show(daily, { days, groups: byDay.groups }, ({ groups }) => h("div.stack", currencies.length
      ? currencies.map((currency) => panel(`By day, in ${currency} (UTC)`, columns(days, groups, currency)))
      : h("div.panel", groups.length
        ? empty("Nothing in this period has a price", "Give the models prices in a catalogue, and reprice their charges.")
        : empty("Nothing was spent in this period", "Every model call is priced as it ends, and appears here."))));
    show(shares, byDay.groups.length > 0 && [byModel.groups, byTenant.groups], ([models, tenants]) =>
      h("div.pair", panel("By model", bars(models, "model", currencies)), panel("By tenant", bars(tenants, "tenant", currencies))));
    show(budgets, limits, ({ items }) => panel("Budgets", items.length
      ? h("ul.bars", items.map(budget))
      : empty("No stored budgets", "Set one with ", h("code", "runtime.budgets.set"), ". Limits in an agent's code are not listed.")));
  }, { on: /^(cost|budget)\./, every: 60, gap: 3 });

  const range = select("Period", RANGES.map((days) => [days, `Last ${days} days`]), filters.days, filter("days"));
  return [heading("Spend", !me.tenant_id && searchBox("Tenant", filters.tenant, filter("tenant")), range), totals, daily, shares, budgets];
}

function summary({ by_currency, missing, usage }) {
  const tokens = (number) => `${usage.unknown_attempts || usage.estimated_attempts ? "at least " : ""}${count(number)}`;
  return h("div.stack",
    h("div.figures.large",
      figure("Spent", cost(by_currency, missing)),
      figure("Model calls", count(usage.attempts)),
      figure("Tokens in", tokens(usage.input_tokens)),
      figure("Tokens out", tokens(usage.output_tokens))),
    missing.length > 0 && h("p.unpriced", "Some charges are not fully priced. They lack ", exact(missing.join("; ")), "."));
}

function budget({ tenant_id, name, limit, spent, held, unknown, on_exceeded }) {
  const allowed = Number(limit.amount ?? limit.tokens);
  const amount = (number) => (limit.amount === null ? `${count(number)} tokens` : money(number, limit.currency));
  const used = allowed ? (Number(spent) + Number(held)) / allowed : 1;
  const title = h("span", exact(name), " ", h("span.quiet", exact(tenant_id)), " ", badge(on_exceeded));
  if (spent === null) return h("li", title, h("span", `${amount(allowed)}, for each ${limit.scope}`));
  const figures = `${unknown ? "at least " : ""}${amount(spent)}${Number(held) ? ` + ${amount(held)} held` : ""} of ${amount(allowed)}`;
  return h("li", title, h("span", { class: unknown && "unpriced", title: unknown }, figures), meter(used, used >= 1 ? "bad" : used >= 0.8 ? "warn" : "good"));
}
