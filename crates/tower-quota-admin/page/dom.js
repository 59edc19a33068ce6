// Building and updating the DOM.

/** @typedef {Node | string | false | null | undefined} Child */

/** @type {WeakMap<Node, (() => void) | undefined>} */
export const clickHandlers = new WeakMap();

/**
 * @param {string} selector A tag and its classes, such as `p.muted`.
 * @param {...Child} children
 * @returns {Element}
 */
export function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const isSvg = tag === "svg" || tag === "path";
  const node = isSvg ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  node.classList.add(...classes.filter(Boolean));
  node.append(...present(children));
  return node;
}

/** @param {Child[]} children */
export const present = (children) => children.flatMap((child) => (child ? [child] : []));

/**
 * @param {Element} node
 * @param {Record<string, string | number>} attributes
 */
export function withAttributes(node, attributes) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, String(value));
  return node;
}

/**
 * @param {Child} label
 * @param {() => void} onClick
 */
export function button(label, onClick, classes = "") {
  const node = withAttributes(el(`button.${classes}`, label), { type: "button" });
  clickHandlers.set(node, onClick);
  return node;
}

/**
 * @template {Element} T
 * @param {string} id
 * @param {new () => T} type
 */
export function byId(id, type) {
  const node = document.getElementById(id);
  if (!(node instanceof type)) throw new Error(`The page has no #${id}.`);
  return node;
}

/**
 * Gives `parent` these children. Nodes are reused, so that focus and selected text survive a poll.
 * @param {Element} parent
 * @param {Child[]} children
 */
export function update(parent, children) {
  const wanted = present(children).map((child) => (typeof child === "string" ? new Text(child) : child));
  for (const [index, next] of wanted.entries()) {
    const old = parent.childNodes[index];
    if (!old) {
      parent.append(next);
    } else if (old.nodeName !== next.nodeName) {
      old.replaceWith(next);
    } else if (old instanceof Element && next instanceof Element) {
      for (const name of old.getAttributeNames()) {
        if (name !== "open" && !next.hasAttribute(name)) old.removeAttribute(name);
      }
      for (const { name, value } of next.attributes) {
        if (old.getAttribute(name) !== value) old.setAttribute(name, value);
      }
      clickHandlers.set(old, clickHandlers.get(next));
      update(old, [...next.childNodes]);
    } else if (old.nodeValue !== next.nodeValue) {
      old.nodeValue = next.nodeValue;
    }
  }
  while (parent.childNodes.length > wanted.length) parent.lastChild?.remove();
}
