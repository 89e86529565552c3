// Views describe elements with `h`, and `patch` changes only what differs. So focus, scrolling and
// selected text survive each update. A string is only ever a text node: nothing here parses markup.

const SVG = "http://www.w3.org/2000/svg";
const PROPERTIES = new Set(["value", "checked"]);

/**
 * `h("a.big", {href, onclick}, child, [children])`. Empty children are dropped.
 * An element whose `key` changes is made anew. `mounted` is called once with the element, and
 * `updated` after each patch of it.
 */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const given = children[0];
  const hasProps = given?.constructor === Object && !given.isView;
  const props = hasProps ? { ...children.shift() } : {};
  props.class = [...classes, props.class].flat().filter(Boolean).join(" ") || null;
  return { isView: true, tag: tag || "div", props, children: present(children) };
}

export function patch(parent, ...children) {
  const callbacks = [];
  patchChildren(parent, present(children), callbacks);
  for (const callback of callbacks) callback();
}

function present(children) {
  return children.flat(Infinity).filter((child) => child || child === 0);
}

function identity(view) {
  return view.isView ? `${view.tag} ${view.props.key ?? view.props.class?.split(" ")[0]}` : "#text";
}

function patchChildren(parent, views, callbacks) {
  const unused = new Map();
  for (let node = parent.lastChild; node; node = node.previousSibling) {
    const name = node.view ? identity(node.view) : "#text";
    unused.get(name)?.push(node) ?? unused.set(name, [node]);
  }
  const nodes = views.map((view) => unused.get(identity(view))?.pop() ?? create(parent, view));
  for (const node of [...unused.values()].flat()) node.remove();
  let next = parent.firstChild;
  nodes.forEach((node, index) => {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
    update(node, views[index], callbacks);
  });
}

function create(parent, view) {
  if (!view.isView) return document.createTextNode("");
  const drawn = view.tag === "svg" || parent.namespaceURI === SVG;
  return drawn ? document.createElementNS(SVG, view.tag) : document.createElement(view.tag);
}

function update(node, view, callbacks) {
  if (!view.isView) {
    if (node.textContent !== String(view)) node.textContent = view;
    return;
  }
  const before = node.view;
  if (before === view) return;
  node.view = view;
  patchChildren(node, view.children, callbacks);
  for (const name in { ...before?.props, ...view.props }) {
    const [old, value] = [before?.props[name], view.props[name]];
    if (old !== value) set(node, name, value, old);
  }
  const { mounted, updated } = view.props;
  if (mounted && !before) callbacks.push(() => mounted(node));
  if (updated) callbacks.push(() => updated(node));
}

function set(element, name, value, old) {
  if (name === "key" || name === "mounted" || name === "updated") return;
  if (name === "style") {
    for (const property in { ...old, ...value }) {
      if (old?.[property] !== value?.[property]) element.style.setProperty(property, value?.[property] ?? "");
    }
  } else if (name.startsWith("on") || PROPERTIES.has(name)) {
    element[name] = value ?? null;
  } else if (value == null || (value === false && !name.startsWith("aria-"))) {
    element.removeAttribute(name);
  } else {
    element.setAttribute(name, value);
  }
}

let draw = () => {};
let scheduled = false;

export function onRedraw(callback) {
  draw = callback;
}

/** Draws once, after the code that is running now. */
export function redraw() {
  if (scheduled) return;
  scheduled = true;
  queueMicrotask(() => {
    scheduled = false;
    draw();
  });
}

/** Remembers the last result, for as long as the first argument's items stay the same. */
export function memo() {
  let last, result;
  return (inputs, compute) => {
    if (!last || inputs.some((input, index) => input !== last[index])) [last, result] = [inputs, compute()];
    return result;
  };
}
