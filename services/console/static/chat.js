// A conversation with a served agent.

import { href, remember, sessionHref } from "./address.js";
import { freshKey, get, may, path, post } from "./api.js";
import { following, h, show, sync } from "./dom.js";
import { Drafts } from "./drafts.js";
import { plural, when, words } from "./format.js";
import { keepFresh } from "./live.js";
import { signalButton } from "./signal.js";
import { follow } from "./stream.js";
import { contentText, exact, prose } from "./text.js";
import { action, badge, button, empty, heading, resumeButton, toast } from "./widgets.js";

const SHOWN = 200;
const OPEN = ["queued", "running", "suspended"];

export function chat(view) {
  let { id, tenant } = view.params;
  let [agents, messages, run, queued, key, shown, refresh] = [null, [], null, [], freshKey(), SHOWN, () => {}];
  let owner; // The agent of the session's latest run: null if it has none, and undefined until that is known.
  const drafts = new Drafts();
  const [log, status, link] = [h("ol.pane", { "aria-label": "Conversation", tabindex: 0 }), h("div", { role: "status" }), h("span")];
  const picker = h("select", { "aria-label": "Agent", hidden: true, onchange: () => draw() });
  const choice = h("div", { role: "status" });
  const box = h("textarea", {
    rows: 2, "aria-label": "Message", placeholder: "Write a message", title: "Enter sends. Shift+Enter starts a line.", "data-first": true,
    oninput: () => (key = freshKey()), // Sending the same text again after a failure cannot start a second run.
    onkeydown(event) {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      submit.click();
    },
  });
  const submit = action("Send", async () => {
    const text = box.value;
    if (!text.trim()) return;
    await send(text);
    if (box.value.startsWith(text)) box.value = box.value.slice(text.length);
  }, "primary");

  async function send(input) {
    if (run?.question) await post(path`runs/${run.id}/steer`, { tenant }, { input }, { "Idempotency-Key": key });
    else {
      if (!picker.value) {
        picker.focus();
        throw new Error(agents?.length === 0 ? "No agent is served here." : "Choose an agent first.");
      }
      const started = await post("runs", { tenant }, { agent: picker.value, input, session_id: id }, { "Idempotency-Key": key });
      if (!id && !view.signal.aborted) {
        [id, tenant, owner] = [started.session_id, started.tenant_id, started.agent];
        remember({ id, tenant });
        watch();
      }
    }
    key = freshKey();
    draw(true);
    refresh(true);
  }

  function draw(jump) {
    const hidden = Math.max(messages.length - shown, 0);
    const items = [...(hidden ? [{ key: "earlier", hidden }] : []), ...messages.slice(hidden), ...drafts.list(), ...queued];
    if (!items.length && agents && !id) items.push({ key: "welcome", agent: agents.find((each) => each.name === picker.value) });
    show(choice, id && owner !== undefined && agents?.length > 0 && !picker.value && { owner }, () => h("p.progress.quiet",
      owner ? ["This session's agent, ", exact(owner), ", is not served here."] : "This session has no agent yet.", " Choose one to go on with."));
    following(log, () => sync(log, items, (item) => item.key, (item) => {
      if (item.key === "welcome") return h("li", welcome(item.agent));
      if (!item.hidden) return bubble(item);
      return h("li", button(`Show earlier (${plural(item.hidden, "message")})`, () => {
        shown += SHOWN;
        draw();
      }));
    }), jump);
  }

  function watch() {
    const snapshot = () => get(path`sessions/${id}/snapshot`, { tenant }, view.signal);
    let seen;
    show(link, may("auditor"), () => h("a.button", { href: sessionHref(id, tenant) }, "Timeline"));
    refresh = keepFresh(view, async () => {
      const { position, agent } = await get(path`sessions/${id}`, { tenant }, view.signal);
      if (position === seen) return;
      const { items } = await get("runs", { session_id: id, tenant }, view.signal);
      const now = await snapshot();
      const runId = now.run_id ?? items[0]?.id;
      run = runId && await get(path`runs/${runId}`, { tenant }, view.signal);
      await loaded;
      if (owner === undefined) {
        owner = agent;
        if (!picker.value && agents.some((each) => each.name === agent)) picker.value = agent;
      }
      [seen, messages] = [position, now.messages.flatMap((message, index) => parts(message, index, now.questions))];
      queued = now.queued.flatMap((message, index) => parts(message, `queued ${index}`)).map((part) => ({ ...part, open: true }));
      // A child's question, or a team's, is not among the messages.
      const isSaid = Boolean(run?.question && messages.at(-1)?.text.endsWith(run.question.question));
      drafts.settle(now);
      following(log, () => show(status, run && { ...run, isSaid }, (each) => progress(each, tenant, (answer) => send(answer).then(() => box.focus()))));
      draw();
    }, { every: may("auditor") ? 30 : 10, gap: 0.1 }); // An end user's stream does not tell of a decision.
    const start = async () => {
      const now = await snapshot();
      drafts.reset(now);
      refresh();
      return now.position;
    };
    follow({ session_id: id, tenant }, start, (event) => {
      drafts.take(event);
      if (event.type.startsWith("message.")) draw();
      if (event.type !== "message.delta") refresh();
    }, view.signal);
  }

  const loaded = get("agents").then(({ items }) => {
    agents = items;
    // Another agent has other tools and guardrails, so a session is never handed to one that nobody chose.
    if (id) picker.append(h("option", { value: "", disabled: true, selected: true }, "Choose an agent"));
    picker.append(...agents.map(({ name }) => h("option", { value: name }, name)));
    picker.hidden = !agents.length;
    draw();
  }, (error) => {
    agents = [];
    toast(error.message);
  });
  if (id) watch();

  return [
    heading("Chat", picker, link, h("a.button", { href: href("chat", { new: Date.now() }) }, "New chat")),
    h("section.panel.chat", log, status, choice, h("div.composer", box, submit)),
  ];
}

function parts({ role, content, tool_name }, index, questions = {}) {
  const calls = typeof content === "string" ? [] : content.filter((block) => block.type === "tool_call");
  const text = contentText(content);
  return [
    { kind: role === "tool" ? "result" : role, text: role === "tool" ? `${tool_name}: ${text.slice(0, 300)}` : text },
    ...calls.map((call) => (Object.hasOwn(questions, call.id) ? { kind: "assistant", text: questions[call.id] } : { kind: "call", text: call.name })),
  ].filter((part) => part.text).map((part, i) => ({ ...part, key: `${index}.${i}` }));
}

const bubble = ({ kind, text, open }) =>
  h(["call", "result"].includes(kind) ? "li.said.aside" : "li.said", { "data-kind": kind, "aria-busy": open && "true" }, h("span.who", kind), prose(text));

const welcome = (agent) => (agent
  ? empty(["Talk to ", exact(agent.name)], agent.description || "Your first message starts a session.")
  : empty("No agent is served here", "Name yours when you start the server: ", h("code", "annalis serve app.py:agent")));

function cause(run) {
  if (run.detail === "timer") return ["sleeping", run.wakes_at && [", wakes ", when(run.wakes_at)]];
  if (run.detail === "signal") return ["waiting for a signal", run.signals.length > 0 && [": ", exact(run.signals.join(", "))]];
  return prose(run.error ?? words(run.detail ?? ""));
}

function progress(run, tenant, answer) {
  const open = OPEN.includes(run.status);
  const decidable = ["approval", "outcome_unknown"].includes(run.detail);
  return h("div.progress.tools",
    run.question
      ? [!run.isSaid && h("strong", prose(run.question.question)), run.question.options.map((option) => action(prose(option), () => answer(option)))]
      : [badge(run.status), run.status !== "completed" && h("span.quiet", decidable ? (run.stalled ? "decided, and waiting to be resumed" : "waiting for a person to decide") : cause(run))],
    run.handoff_chain.length > 1 && h("span.quiet", "with ", exact(run.handoff_chain.at(-1))),
    run.signals.length > 0 && may("approver") && signalButton(run.id, tenant),
    run.pending.length > 0 && h("a", { href: href("inbox") }, "Open the inbox"),
    run.resumable && resumeButton(run.id, tenant),
    open && action("Cancel run", () => post(path`runs/${run.id}/cancel`, { tenant }), "plain danger"));
}
