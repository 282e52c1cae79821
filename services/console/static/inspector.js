// One moment of a session, exactly: its event, the request that the model last got, and the session's state.

import { sessionHref } from "./address.js";
import { getExactly, may, path, post } from "./api.js";
import { h } from "./dom.js";
import { count, plural } from "./format.js";
import { contentText, exact, json, prose } from "./text.js";
import { action, button, dialog, empty, setIdle } from "./widgets.js";

const RECENT = 30;

export const forkButton = (id, tenant, seq) => may("user") && action("Fork here", async () => {
  const fork = await post(path`sessions/${id}/forks`, { tenant }, { at: seq() });
  location.hash = sessionHref(fork.id, fork.tenant_id);
});

export function inspect({ id, tenant, seq, last, tab = "Event" }) {
  const read = (part, at) => getExactly(path`sessions/${id}/` + part, { tenant, at });
  const tabs = {
    Event: async () => json(await read(`events/${seq}`)),
    Request: async () => request(await read("request", seq)),
    State: async () => {
      const { messages, ...rest } = await read("snapshot", seq);
      return json({ ...rest, messages: messages.length });
    },
  };
  const [body, place] = [h("div.inspected", { tabindex: 0 }), h("output")];
  const choices = Object.keys(tabs).map((name) => button(name, () => load(seq, name)));
  const [previous, next] = [button("Previous", () => load(seq - 1, tab)), button("Next", () => load(seq + 1, tab))];

  async function load(to, name) {
    if (to < 1 || to > last) return;
    [seq, tab] = [to, name];
    place.textContent = `Event ${count(seq)}`;
    setIdle(previous, seq === 1);
    setIdle(next, seq === last);
    for (const choice of choices) choice.ariaPressed = choice.textContent === tab;
    const content = await tabs[tab]().catch((error) => empty("Nothing to show", error.message));
    if (seq === to && tab === name) body.replaceChildren(content);
  }

  dialog("Inspect", h("div.tools", h("div.tabs", choices), place, previous, next, forkButton(id, tenant, () => seq)), body);
  load(seq, tab);
}

/** Its content is built only when it is opened, since a request may hold thousands of messages. */
function folded(title, content) {
  const ontoggle = ({ target }) => target.children.length === 1 && target.append(content());
  return h("details", { ontoggle }, h("summary", title));
}

function request(sent) {
  const message = (each) => h("li.said", { "data-kind": each.role },
    h("span.who", each.role),
    prose(contentText(each.content)),
    Array.isArray(each.content) && each.content.filter((block) => block.type === "tool_call").map(({ name, args }) => json({ name, args })));
  const older = sent.messages.slice(0, -RECENT);
  return h("div.stack",
    h("p", "Sent to ", h("strong", exact(sent.model)), ` at event ${sent.seq}, with ${plural(sent.messages.length, "message")}.`,
      sent.withheld && " Its text was not recorded, because the agent guards its output."),
    folded("The whole request, as JSON", () => json(sent)),
    folded(plural(sent.tools.length, "tool"), () => json(sent.tools)),
    older.length > 0 && folded(plural(older.length, "earlier message"), () => h("ol.stack", older.map(message))),
    h("ol.stack", sent.messages.slice(-RECENT).map(message)));
}
