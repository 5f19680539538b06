// Whatever comes from a run is put on the page as text, never as markup.

export const $ = (selector) => document.querySelector(selector);

export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

/** Text in which backticks enclose code. */
export const withCode = (text) => text.split("`").map((part, index) => (index % 2 ? element("code", {}, part) : part));

const shown = new WeakMap();

// Unlike the selection's other properties, its ranges can be read without laying out the page.
function isSelected(node) {
  const range = getSelection().rangeCount && getSelection().getRangeAt(0);
  return range && !range.collapsed && range.intersectsNode(node);
}

/** Fills a node with `build(value)`, unless it shows that value already or the user has selected text in it. */
export function put(node, value, build = (text) => [text]) {
  const key = JSON.stringify(value);
  if (shown.get(node) === key || (shown.has(node) && isSelected(node))) return;
  shown.set(node, key);
  node.replaceChildren(...build(value));
}

/** Gives a parent one child per key, in order. Children that stay are left in place, and keep focus and selection. */
export function arrange(parent, keys, create) {
  const [old, wanted] = [new Map([...parent.children].map((child) => [child.dataset.key, child])), new Set(keys)];
  old.forEach((child, key) => wanted.has(key) || child.remove());
  const focused = document.activeElement;
  const children = keys.map((key, index) => {
    const child = old.get(key) ?? create(key);
    child.dataset.key = key;
    if (parent.children[index] !== child) parent.insertBefore(child, parent.children[index] ?? null);
    return child;
  });
  if (document.activeElement !== focused) focused.focus({ preventScroll: true });
  return children;
}

export function fill(select, entries, value) {
  const texts = new Map(entries);
  arrange(select, [...texts.keys()], (key) => new Option(texts.get(key), key));
  if (select.value !== value) select.value = value;
}
