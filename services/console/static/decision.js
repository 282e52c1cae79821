// The card of one call that waits: its exact arguments, and the ways to decide it.

import { sessionHref } from "./address.js";
import { may, parseExactly, path, post } from "./api.js";
import { h, show } from "./dom.js";
import { plural, when } from "./format.js";
import { announce } from "./live.js";
import { exact, json, jsonText, prose } from "./text.js";
import { action, badge, button, resumeButton } from "./widgets.js";

export function card(call) {
  const tenant = call.tenant_id;
  const [state, resume] = [h("span", { role: "status" }, badge(call.unknown ? "outcome unknown" : "needs approval", call.unknown ? "bad" : "warn")), h("span")];
  const [shown, problem] = [h("div", json(call.args)), h("p.problem", { role: "alert" })];
  const label = call.unknown ? "Result, for the model to read (optional)" : "Reason (optional)";
  const note = h("input", { "aria-label": label, placeholder: label });
  const controls = h("fieldset.tools");
  const place = h("span.id", exact(call.session_id));
  const agents = call.path.map((name, i) => [i > 0 && " › ", exact(name)]);
  let editor;

  const decide = (name, route, body, outcome, kind) => action(name, async () => {
    problem.textContent = "";
    try {
      const sent = body();
      await post(route, { tenant, forks: call.unknown }, sent);
      if (sent.args) shown.replaceChildren(json(sent.args));
      self.settle(outcome, kind === "danger" ? "bad" : "good");
    } catch (error) {
      problem.textContent = error.message;
    }
    announce();
  }, kind);

  function edited() {
    const args = parseExactly(editor.value);
    if (args?.constructor !== Object) throw new Error("The arguments must be a JSON object.");
    return args;
  }

  function approval() {
    const route = path`approvals/${call.id}/`;
    const approve = decide("Approve", `${route}approve`, () => ({ reason: note.value, args: editor && edited() }), "Approved", "primary");
    const edit = button("Edit", () => {
      const text = jsonText(call.args);
      const rows = Math.min(text.split("\n").length + 1, 20);
      editor = editor ? undefined : h("textarea.json", { "aria-label": "Arguments", spellcheck: "false", rows }, text);
      shown.replaceChildren(editor ?? json(call.args));
      [edit.textContent, approve.textContent] = editor ? ["Discard edit", "Approve as edited"] : ["Edit", "Approve"];
      editor?.focus();
    });
    return [approve, edit, decide("Deny", `${route}deny`, () => ({ reason: note.value }), "Denied", "danger")];
  }

  function reconciliation() {
    const as = (name, outcome, said) =>
      decide(name, path`uncertain-calls/${call.id}/reconcile`, () => ({ outcome, result: (outcome !== "retry" && note.value) || null }), said);
    return [as("It took effect", "done", "Recorded as done"), as("It did not", "failed", "Recorded as failed"), call.can_retry && as("Run it again", "retry", "To be run again")];
  }

  controls.append(note, ...(call.unknown ? reconciliation() : approval()).filter(Boolean));
  const self = {
    call,
    element: h("article.panel.card", { tabindex: -1, "data-item": true, "aria-label": call.tool },
      h("header", h("h2.id", exact(call.tool)), state, resume,
        h("span.origin.quiet", may("auditor") ? h("a", { href: sessionHref(call.session_id, tenant) }, place) : place,
          " · ", exact(tenant), call.expires_at && [" · expires ", when(call.expires_at)])),
      h("p.quiet.about", [call.agent && ["Agent ", exact(call.agent)], call.user_id && ["user ", exact(call.user_id)], call.since && when(call.since)]
        .filter(Boolean).map((part, i) => [i > 0 && " · ", part])),
      call.path.length > 0 && h("p.quiet", "In ", may("auditor") ? h("a", { href: sessionHref(call.child_run_id, tenant) }, agents) : agents),
      call.unknown && h("p", "It was started, and may or may not have taken effect. Find out, and record what happened."),
      call.unknown && !call.can_retry && h("p.quiet", "It cannot run again: its run has ended, or this session is a fork."),
      call.forks.length > 0 && h("p.quiet", `What happened is also recorded in ${plural(call.forks.length, "fork")}.`),
      Boolean(call.reason) && h("p", prose(call.reason)),
      shown, problem, may("approver") && controls),
    /** A card's own outcome replaces the mere news that it is gone, which may arrive first. */
    settle(outcome, tone) {
      if (self.settledAt && !tone) return;
      self.settledAt = performance.now();
      if (controls.contains(document.activeElement)) self.element.focus({ preventScroll: true });
      controls.disabled = true;
      state.replaceChildren(badge(outcome, tone));
    },
    offerResume(resumable) {
      self.resumable = resumable;
      show(resume, self.resumable, () => resumeButton(call.run_id, tenant));
    },
  };
  return self;
}
