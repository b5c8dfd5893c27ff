// Builds and updates the page. Strings only ever become text nodes and attribute values.

const SVG = new Set(["svg", "path", "line"]);
// What would reorder or hide text.
const INVISIBLE = /[^\P{Cc}\n\t]|[\u061c\u200b-\u200f\u2028-\u202e\u2060-\u206f\ufeff]/gu;
const EVENTS = ["onclick", "oninput", "onsubmit", "onpointermove", "onpointerleave"];

const printable = (text) =>
  text.replace(INVISIBLE, (it) => `\\u{${it.charCodeAt(0).toString(16)}}`);

const nodes = (children) =>
  children
    .flat(Infinity)
    .filter((child) => child || child === 0)
    .map((child) => (child instanceof Node ? child : new Text(printable(String(child)))));

/** `h("a.quiet", { href }, "text")`. Children that are `false`, `null` or empty are left out. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  element.classList.add(...classes);
  const attributes = children[0]?.constructor === Object && !(children[0] instanceof Node);
  for (const [name, value] of Object.entries(attributes ? children.shift() : {})) {
    if (EVENTS.includes(name)) element[name] = value;
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  element.append(...nodes(children));
  return element;
}

/** Gives `parent` these children with the fewest changes, which keeps focus, selection and scroll. */
export function show(parent, ...children) {
  const wanted = nodes(children);
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
  wanted.forEach((next, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(next);
    else if (old.nodeName !== next.nodeName || old.id !== next.id) old.replaceWith(next);
    else if (old instanceof Text) old.data === next.data || (old.data = next.data);
    else update(old, next);
  });
}

function update(old, next) {
  for (const name of old.getAttributeNames())
    if (!next.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of next.attributes)
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  for (const name of EVENTS) old[name] = next[name];
  show(old, ...next.childNodes);
}

export const card = (id, title, ...body) =>
  h(
    "section.card",
    { id },
    title && h("header", h("h2", [title].flat()[0]), [title].flat().slice(1)),
    body,
  );

export const empty = (...text) => h("p.empty", text);

export const badge = (text, tone = "plain") => h(`span.badge.${tone}`, text);

/** A heading that starts with `>` is for a column of numbers. */
export function table(headings, rows) {
  const kind = headings.map((it) => (it.startsWith(">") ? ".number" : ""));
  const head = h(
    "tr",
    headings.map((it, at) => h(`th${kind[at]}`, it.replace(">", ""))),
  );
  const body = rows.map((cells) =>
    h(
      "tr",
      cells.map((it, at) => h(`td${kind[at]}`, [it])),
    ),
  );
  return h("div.scroll", h("table", h("thead", head), h("tbody", body)));
}

export const facts = (pairs) =>
  h(
    "dl",
    pairs.filter(([, it]) => it).map(([name, it]) => [h("dt", [name]), h("dd", [it])]),
  );

export const choice = (options, chosen, choose) =>
  h(
    "div.choice",
    options.map((it) =>
      h("button", { "aria-pressed": String(it === chosen), onclick: () => choose(it) }, it),
    ),
  );

export const sandboxLink = (id) =>
  h("a.mono", { href: `#/sandboxes/${encodeURIComponent(id)}` }, id);
