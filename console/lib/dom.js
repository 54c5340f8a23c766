// Building the page. A string only ever becomes a text node or an attribute's value.

/** @typedef {Node | string | null | undefined | false} Child */
/** @typedef {Record<string, string | number | boolean | null | undefined | ((event: any) => void)>} Attributes */

/** Characters that hide text or reorder a line. */
const DECEPTIVE = /(?![\n\t])[\p{Cc}\u200b\u200e\u200f\u2028-\u202e\u2066-\u2069\ufeff]/gu;

let lastId = 0;

export function newId() {
  return `id-${++lastId}`;
}

/** @param {string} text */
export function visible(text) {
  return text.replace(DECEPTIVE, (character) => `\\u{${character.charCodeAt(0).toString(16)}}`);
}

/**
 * An element. An attribute named `onNAME` is a listener.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Attributes} attributes
 * @param {...(Child | Child[])} children
 */
export function h(tag, attributes = {}, ...children) {
  return fill(assign(document.createElement(tag), attributes), ...children);
}

/**
 * @param {string} tag
 * @param {Attributes} attributes
 * @param {...(Child | Child[])} children
 */
export function svg(tag, attributes = {}, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  return fill(assign(element, attributes), ...children);
}

/**
 * @template {Element} E
 * @param {E} element
 * @param {Attributes} attributes
 */
export function assign(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice(2), value);
    else if (value === false || value === null || value === undefined) element.removeAttribute(name);
    else element.setAttribute(name, value === true ? "" : String(value));
  }
  return element;
}

/**
 * Replaces an element's content.
 * @template {Element} E
 * @param {E} element
 * @param {...(Child | Child[])} children
 */
export function fill(element, ...children) {
  const present = children.flat().flatMap((child) => (child ? [child] : []));
  element.replaceChildren(...present.map((child) => (typeof child === "string" ? visible(child) : child)));
  return element;
}

/** @type {WeakMap<Element, string>} */
const drawn = new WeakMap();

/**
 * Redraws an element only if `state` has changed, so that polling disturbs neither a selection
 * nor the focus, which goes to the control in the same place.
 * @param {Element} element
 * @param {unknown} state
 * @param {() => Child | Child[]} draw
 */
export function update(element, state, draw) {
  const signature = JSON.stringify(state);
  if (drawn.get(element) === signature) return;
  drawn.set(element, signature);
  const focused = controls(element).findIndex((control) => control === document.activeElement);
  fill(element, draw());
  if (focused >= 0) (controls(element)[focused] ?? document.querySelector("main"))?.focus({ preventScroll: true });
}

/** @param {Element} element */
function controls(element) {
  return [.../** @type {NodeListOf<HTMLElement>} */ (element.querySelectorAll("a[href], button"))];
}

/**
 * Keeps one child for each item, in order. A child stays the same element while its key does.
 * @template Item
 * @param {HTMLElement} parent
 * @param {"tr" | "li" | "section"} tag
 * @param {Item[]} items
 * @param {(item: Item) => string} keyOf
 * @param {(child: HTMLElement, item: Item) => void} draw
 */
export function reconcile(parent, tag, items, keyOf, draw) {
  const focused = document.activeElement;
  const children = /** @type {HTMLElement[]} */ ([...parent.children]);
  const existing = new Map(children.map((child) => [child.dataset.key, child]));
  const wanted = new Set(items.map(keyOf));
  for (const child of children) if (!wanted.has(child.dataset.key ?? "")) child.remove();
  let next = parent.firstElementChild;
  for (const item of items) {
    const child = existing.get(keyOf(item)) ?? h(tag, { "data-key": keyOf(item) });
    draw(child, item);
    if (child === next) next = child.nextElementSibling;
    else parent.insertBefore(child, next);
  }
  // Moving an element takes the focus from it.
  if (focused instanceof HTMLElement && focused !== document.activeElement && parent.contains(focused)) {
    focused.focus({ preventScroll: true });
  }
}
