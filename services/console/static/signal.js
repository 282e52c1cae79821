// Sending a signal to a workflow that waits for one.

import { freshKey, get, parseExactly, path, post } from "./api.js";
import { h } from "./dom.js";
import { announce } from "./live.js";
import { action, dialog } from "./widgets.js";

export const signalButton = (id, tenant) => action("Send a signal", async () => {
  const { signals } = await get(path`runs/${id}`, { tenant });
  if (!signals.length) throw new Error("The run no longer waits for a signal.");
  const name = h("select", { "aria-label": "Signal" }, [...new Set(signals)].map((each) => h("option", { value: each }, each)));
  const label = "Data, as JSON (optional)";
  const data = h("textarea.json", { "aria-label": label, placeholder: label, spellcheck: "false", rows: 5 });
  const key = freshKey();
  const send = action("Send signal", async () => {
    await post(path`runs/${id}/signals`, { tenant }, { name: name.value, data: data.value.trim() ? parseExactly(data.value) : null }, { "Idempotency-Key": key });
    form.close();
    announce();
  }, "primary");
  const form = dialog("Send a signal", h("div.stack", name, data, h("div.tools", send)));
  form.classList.add("small");
});
