// Numbers, money and times for people.

import { h } from "./dom.js";

export const count = (number) => Number(number).toLocaleString("en");
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const words = (name) => name.replaceAll("_", " ");

export function duration(seconds) {
  const size = Math.abs(seconds);
  if (size < 0.9995) return `${Math.round(seconds * 1000)} ms`;
  const [unit, length] = size < 90 ? ["s", 1] : size < 5400 ? ["min", 60] : size < 172800 ? ["h", 3600] : ["d", 86400];
  return `${(seconds / length).toFixed(1)} ${unit}`;
}

const cents = new Intl.NumberFormat("en", { minimumFractionDigits: 2, maximumFractionDigits: 2 });
const small = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });

/** A small amount keeps three digits, so that it never looks like none. */
export const money = (amount, currency) => `${(Math.abs(amount) < 0.1 ? small : cents).format(amount)} ${currency}`;

/** `known` is by currency. Currencies are never added up, and what is unpriced is never zero. */
export function cost(known, missing) {
  const parts = Object.entries(known).filter(([, amount]) => !missing.length || Number(amount));
  const text = parts.map(([currency, amount]) => money(amount, currency)).join(" + ");
  if (!missing.length) return h("span", { title: parts.map(([currency, amount]) => `${amount} ${currency}`).join(" + ") }, text || "0");
  return h("span.unpriced", { title: `It lacks ${missing.join("; ")}` }, text ? `at least ${text}` : "unknown");
}

const relative = new Intl.RelativeTimeFormat("en", { style: "short" });

function fromNow(time) {
  const seconds = (new Date(time) - Date.now()) / 1000;
  const [unit, length] = [["day", 86400], ["hour", 3600], ["minute", 60]].find(([, each]) => Math.abs(seconds) >= each) ?? [];
  return unit ? relative.format(Math.trunc(seconds / length), unit) : seconds > 5 ? "within a minute" : "just now";
}

export const when = (time) => h("time.relative", { datetime: time, title: new Date(time).toLocaleString() }, fromNow(time));

setInterval(() => {
  for (const each of document.querySelectorAll("time.relative")) each.textContent = fromNow(each.dateTime);
}, 20_000);
