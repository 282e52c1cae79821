// Chat with a served agent through AG-UI's own client, and answer its interrupts.
//
//   npm install && ANNALIS_TOKEN=... node chat.js http://127.0.0.1:8000/v1/agui/support

import { randomUUID } from "node:crypto";
import { createInterface } from "node:readline";
import { HttpAgent } from "@ag-ui/client";

const agent = new HttpAgent({
  url: process.argv[2],
  headers: { Authorization: `Bearer ${process.env.ANNALIS_TOKEN}` },
});
const lines = createInterface({ input: process.stdin })[Symbol.asyncIterator]();

// A model's text must not steer the terminal.
const show = (text) => process.stdout.write(text.replace(/[^\P{Cc}\n\t]/gu, "\ufffd"));

async function ask(prompt) {
  show(prompt);
  const { value, done } = await lines.next();
  return done ? process.exit() : value;
}

async function answer({ id: interruptId, reason, message, metadata, expiresAt }) {
  const call = metadata?.tool ? ` ${JSON.stringify(metadata.args)}` : "";
  const hint = { tool_call: " [y/n]", input_required: "" }[reason] ?? " [Enter looks again]";
  const line = await ask(`${message}${call}${hint} `);
  const payload = { tool_call: { approved: line === "y" }, input_required: { answer: line } }[reason];
  const expired = expiresAt && new Date(expiresAt) <= new Date();
  return payload && !expired ? { interruptId, status: "resolved", payload } : { interruptId, status: "cancelled" };
}

agent.subscribe({
  onTextMessageContentEvent: ({ event }) => void show(event.delta),
  onTextMessageEndEvent: () => void show("\n"),
  onRunErrorEvent: ({ event }) => void show(`${event.code}: ${event.message}\n`),
});

for (;;) {
  const resume = [];
  for (const interrupt of agent.pendingInterrupts) resume.push(await answer(interrupt));
  if (!resume.length) agent.addMessage({ id: randomUUID(), role: "user", content: await ask("> ") });
  await agent.runAgent({ resume });
}
