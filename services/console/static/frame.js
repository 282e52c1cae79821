// What surrounds every view: navigation, the state of the connection, the caller and the theme.

import { href } from "./address.js";
import { connection, may, me } from "./api.js";
import { h } from "./dom.js";
import { waiting } from "./inbox.js";
import { listenToKeys, showKeys } from "./keys.js";
import { announce, keepFresh } from "./live.js";
import { exact } from "./text.js";
import { VIEWS } from "./views.js";
import { button, select } from "./widgets.js";

const THEME = "annalis.theme";
const root = document.documentElement;
root.dataset.theme = localStorage.getItem(THEME) ?? "auto";

export function frame(signal, signOut) {
  const [main, unread] = [h("main"), h("span.unread")];
  const views = Object.entries(VIEWS).filter(([, view]) => view.title && view.allowed());
  const links = new Map(views.map(([name, { title }]) => [name, h("a", { href: href(name) }, title, name === "inbox" && unread)]));
  const themes = [["auto", "Auto theme"], ["light", "Light"], ["dark", "Dark"]];
  let title;
  const retitle = () => {
    document.title = `${unread.textContent && `(${unread.textContent}) `}${title ? `${title} · ` : ""}Annalis`;
  };
  document.body.replaceChildren(
    h("aside.side",
      h("div.brand", h("img", { src: "console/icon.svg", alt: "" }), "Annalis", indicator(signal)),
      h("nav", { "aria-label": "Views" }, [...links.values()]),
      h("footer",
        h("div.caller", h("strong", exact(me.actor)), h("span.quiet", me.roles.join(", "), " · ", exact(me.tenant_id ?? "all tenants"))),
        select("Theme", themes, root.dataset.theme, (theme) => localStorage.setItem(THEME, (root.dataset.theme = theme))),
        button("Keys", () => showKeys(views), "plain wide-only"),
        button("Sign out", signOut, "plain"),
      ),
    ),
    main,
  );
  listenToKeys(views, signal);
  if (links.has("inbox")) {
    keepFresh({ signal, report() {} }, async () => {
      const { calls, runs, more } = await waiting(signal);
      const total = calls.length + runs.length;
      unread.textContent = total ? `${total}${more ? "+" : ""}` : "";
      retitle();
    }, { on: /^(approval|tool|run|session)\./, every: may("auditor") ? 30 : 3, gap: 1, whenHidden: true });
  }
  return {
    open(name, content) {
      const current = VIEWS[name]?.under ?? name;
      for (const [each, link] of links) link.ariaCurrent = each === current ? "page" : null;
      title = VIEWS[current]?.title;
      retitle();
      main.replaceChildren(...content);
      main.scrollTop = 0;
      (main.querySelector("[data-first]") ?? main.querySelector("h1")).focus();
    },
  };
}

function indicator(signal) {
  const element = h("span.connection", { role: "status" });
  const set = (tone, text) => {
    if (element.dataset.tone === "bad" && tone === "good") announce();
    if (element.dataset.tone !== tone) [element.dataset.tone, element.textContent] = [tone, text];
  };
  const reached = () => set("good", may("user", "auditor") ? "Live" : "Polling");
  connection.addEventListener("reached", reached, { signal });
  connection.addEventListener("lost", () => set("bad", "Offline"), { signal });
  reached();
  return element;
}
