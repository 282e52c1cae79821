// Signing in, and showing the view that the URL names.

import { here, href } from "./address.js";
import { connection, get, me, token } from "./api.js";
import { h, show } from "./dom.js";
import { frame } from "./frame.js";
import { watchLog } from "./live.js";
import { signInForm } from "./sign-in.js";
import { VIEWS } from "./views.js";
import { empty, heading } from "./widgets.js";

let signedIn, visit, page;

/** The token leaves the URL and the history at once. */
function takeToken() {
  const [, given] = /^#token=(.+)/.exec(location.hash) ?? [];
  if (given) {
    history.replaceState(null, "", location.pathname);
    token.set(given);
  }
  return given;
}

function leave(problem) {
  signedIn?.abort();
  visit?.abort();
  signedIn = null;
  document.title = "Annalis";
  document.body.replaceChildren(signInForm(problem, enter));
  document.querySelector("input").focus();
}

function signOut(problem) {
  token.set(null);
  leave(problem);
}

async function enter() {
  signedIn?.abort();
  signedIn = null;
  try {
    Object.assign(me, await get("me")); // Also with no token, since a host may know its users by a cookie.
  } catch (error) {
    return error.status === 401 ? signOut(token.get() && "That token is not valid here.") : leave(error.message);
  }
  signedIn = new AbortController();
  page = frame(signedIn.signal, () => {
    history.replaceState(null, "", location.pathname);
    signOut();
  });
  watchLog(signedIn.signal);
  navigate();
}

function navigate() {
  const allowed = Object.keys(VIEWS).filter((name) => VIEWS[name].allowed());
  if (!here().view) history.replaceState(null, "", href(allowed[0]));
  const { view, params } = here();
  visit?.abort();
  visit = new AbortController();
  for (const each of document.querySelectorAll("dialog")) each.close();
  const [notice, problems] = [h("div.notice", { role: "alert" }), new Map()];
  const report = (error, source) => {
    if (error) problems.set(source, error.message);
    else problems.delete(source);
    show(notice, [...problems.values()][0], (text) => h("p", text));
  };
  const content = allowed.includes(view)
    ? VIEWS[view].render({ params, signal: visit.signal, report })
    : [heading("Not available"), empty("There is no such view for this token", `Its roles: ${me.roles.join(", ")}.`)];
  page.open(view, [notice, ...content]);
}

connection.addEventListener("refused", () => signedIn && signOut("The token is no longer valid. Sign in again."));
addEventListener("hashchange", () => (takeToken() ? enter() : signedIn && navigate()));
takeToken();
enter();
