// Stored text and JSON, with what could hide or reorder characters made visible.

import { h } from "./dom.js";

const UNSEEN = /((?![ \n])[\p{C}\p{Z}\p{Default_Ignorable_Code_Point}\u2800])/gu;
const MISLEADING = /((?![\t\n\r])[\p{Cc}\u202a-\u202e\u2066-\u2069])/gu;
const TOKEN = /("[^"\\]*(?:\\.[^"\\]*)*":?)/;
const COLOURED_CHARACTERS = 200_000;

const escaped = (character) => character.replace(/[^]/g, (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`);
const marked = (text, pattern) =>
  text.split(pattern).map((part, i) => (i % 2 ? h("mark", { title: "An invisible character" }, escaped(part)) : part));

/** An id, or anything else in which every character counts. */
export const exact = (text) => h("bdi", marked(text, UNSEEN));

/** What somebody said. Emoji and scripts that need joiners keep them. */
export const prose = (text) => h("span.prose", { dir: "auto" }, marked(text, MISLEADING));

/** JSON to edit, in which invisible characters are escapes. */
export const jsonText = (value) => JSON.stringify(value, null, 2).replace(UNSEEN, escaped);

export function json(value) {
  const text = JSON.stringify(value, null, 2);
  if (text.length > COLOURED_CHARACTERS) return h("pre.json", jsonText(value));
  const string = (part) => h(part.endsWith(":") ? "bdi.key" : "bdi.string", marked(part, UNSEEN));
  return h("pre.json", text.split(TOKEN).map((part, i) => (i % 2 ? string(part) : part)));
}

/** What a message's content says, without its reasoning and calls. */
export function contentText(content) {
  if (typeof content === "string") return content;
  const said = content.filter((block) => !["reasoning", "tool_call"].includes(block.type));
  return said.map((block) => block.text ?? `[${block.type}]`).join("\n");
}
