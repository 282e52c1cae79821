// Elements are only ever built here, and a string only ever becomes a text node.

/** `h("a.quiet", {href}, "text")`. Attributes are optional. Children and attributes that are null or false are left out. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") for (const entry of Object.entries(value)) element.style.setProperty(...entry);
    else if (present(value)) element.setAttribute(name, value === true ? "" : value);
  }
  if (classes.length) element.classList.add(...classes);
  for (const child of children.flat(Infinity).filter(present)) element.append(child);
  return element;
}

const present = (value) => value != null && value !== false;
const shown = new WeakMap();
const focusable = (node) => [node, ...node.querySelectorAll("a, button, summary, input, [tabindex]")];

function keepOpen(old, node) {
  const before = old.querySelectorAll("details");
  node.querySelectorAll("details").forEach((each, i) => (each.open = before[i]?.open));
}

/** Make the children of `parent` show `items`. What is unchanged keeps its element, and the focus keeps its place. */
export function sync(parent, items, keyOf, render) {
  const before = shown.get(parent) ?? new Map();
  const after = new Map();
  const focused = document.activeElement;
  let heir = parent.contains(focused) ? parent : null;
  for (const item of items) {
    const [key, print] = [keyOf(item), JSON.stringify(item)];
    const old = before.get(key);
    const node = old?.print === print ? old.node : render(item);
    if (old && old.node !== node) keepOpen(old.node, node);
    if (heir && old?.node.contains(focused)) heir = focusable(node)[focusable(old.node).indexOf(focused)] ?? parent;
    after.set(key, { print, node });
  }
  const wanted = new Set([...after.values()].map((each) => each.node));
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const node of wanted) {
    if (node === next) next = next.nextElementSibling;
    else parent.insertBefore(node, next);
  }
  shown.set(parent, after);
  if (heir === parent) parent.tabIndex = -1;
  if (heir && heir !== document.activeElement) heir.focus({ preventScroll: true });
}

/** `sync` for one value. With none, `parent` is empty. */
export const show = (parent, value, render) => sync(parent, present(value) ? [value] : [], () => 0, render);

/** Run `change`, and stay at the end of `pane` if the reader was there. */
export function following(pane, change, force = false) {
  const atEnd = force || pane.scrollHeight - pane.scrollTop - pane.clientHeight < 60;
  change();
  if (atEnd) pane.scrollTop = pane.scrollHeight;
}
