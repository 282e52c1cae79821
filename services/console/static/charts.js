// Charts of spend. Each scale is of one currency, and what is unpriced is marked, never drawn as nothing.

import { h } from "./dom.js";
import { cost, money } from "./format.js";
import { exact } from "./text.js";
import { tableOf } from "./widgets.js";

const COLOURS = 6;
const BARS = 10;

const amountIn = (currency) => (group) => Number(group.by_currency[currency] ?? 0);
const sum = (numbers) => numbers.reduce((total, each) => total + each, 0);
const tick = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });

export const meter = (share, tone) => h("div.meter", { "data-tone": tone, style: { "--share": Math.min(Math.max(share, 0), 1) } });

function roundedUp(number) {
  const power = 10 ** Math.floor(Math.log10(number || 1));
  return power * [1, 2, 3, 4, 6, 8, 10].find((each) => each * power >= number);
}

/** `groups` are by day and model. */
export function columns(days, groups, currency) {
  const amount = amountIn(currency);
  const byModel = Map.groupBy(groups.filter(amount), (group) => group.key.model);
  const models = [...byModel.keys()].sort((a, b) => sum(byModel.get(b).map(amount)) - sum(byModel.get(a).map(amount)));
  const colour = (model) => ({ "--colour": `var(--series-${Math.min(models.indexOf(model), COLOURS - 1)})` });
  const byDay = Map.groupBy(groups, (group) => group.key.day);
  const rows = days.map((day) => {
    const own = byDay.get(day) ?? [];
    const parts = own.filter(amount).sort((a, b) => models.indexOf(a.key.model) - models.indexOf(b.key.model));
    return { day, parts, total: sum(own.map(amount)), missing: own.flatMap((group) => group.missing) };
  });
  const top = roundedUp(Math.max(...rows.map((each) => each.total), 0));
  const totalOf = ({ total, missing }) => cost({ [currency]: total }, missing);
  const column = (each) => {
    const lines = each.parts.map((part) => `${part.key.model}: ${money(amount(part), currency)}`);
    return h("div.column", { title: [`${each.day}: ${totalOf(each).textContent}`, ...lines].join("\n") },
      each.parts.map((part) => h("i", { style: { ...colour(part.key.model), "--share": Math.max(amount(part) / top, 0) } })),
      each.missing.length > 0 && h("b.unpriced", "?"));
  };
  const named = models.length > COLOURS ? models.slice(0, COLOURS - 1) : models;
  return [
    h("div.chart", { role: "img", "aria-label": `Spend by day in ${currency}. The table below has the figures.` },
      h("div.scale", [top, top / 2, 0].map((each) => h("span", tick.format(each)))),
      h("div.plot", rows.map(column)),
      h("div.days", [0, days.length >> 1, days.length - 1].map((i) => h("span", days[i])))),
    h("div.legend",
      named.map((model) => h("span", h("i", { style: colour(model) }), exact(model))),
      named.length < models.length && h("span", h("i", { style: colour(models.at(-1)) }), "others"),
      rows.some((each) => each.missing.length) && h("span.unpriced", "? has unpriced charges")),
    h("details", h("summary", "As a table"), tableOf([["Day", (each) => each.day], ["Spent", totalOf, "number"]], rows.toReversed())),
  ];
}

export function bars(groups, field, currencies) {
  const bar = (group, known, share) =>
    h("li", exact(group.key[field] ?? "–"), cost(known, group.missing), share !== undefined && meter(share, "busy"));
  const first = (list, render) => [list.slice(0, BARS).map(render), list.length > BARS && h("li.quiet", `and ${list.length - BARS} more`)];
  const priced = currencies.map((currency) => {
    const amount = amountIn(currency);
    const own = groups.filter(amount).sort((a, b) => amount(b) - amount(a));
    return [
      currencies.length > 1 && h("li.who", currency),
      first(own, (group) => bar(group, { [currency]: group.by_currency[currency] }, amount(group) / amount(own[0]))),
    ];
  });
  const rest = groups.filter((group) => !Object.values(group.by_currency).some(Number));
  return h("ul.bars", priced, first(rest, (group) => bar(group, group.by_currency)));
}
