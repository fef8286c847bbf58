// DOM helpers. Strings only become text nodes or attribute values, so users' text is never parsed as HTML.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";

export const getElement = (id) => document.getElementById(id);

/** Replace the children of `parent`, skipping falsy ones so that callers can write `condition && child`. */
export function setChildren(parent, ...children) {
  parent.replaceChildren(...children.filter(Boolean));
  return parent;
}

function initializeElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element[name] = value;
    else if (value !== undefined) element.setAttribute(name, value);
  }
  return setChildren(element, ...children);
}

/** Return a new HTML element. A function in `attributes` is an event handler, such as `onclick`. */
export function createElement(tag, attributes = {}, ...children) {
  return initializeElement(document.createElement(tag), attributes, children);
}

export function createSvgElement(tag, attributes = {}, ...children) {
  return initializeElement(document.createElementNS(SVG_NAMESPACE, tag), attributes, children);
}

/** Call `render`, which replaces elements, and return the keyboard focus to the element with the same id. */
export function preserveFocus(render) {
  const focusedId = document.activeElement?.id;
  render();
  if (focusedId && document.activeElement === document.body) getElement(focusedId)?.focus({ preventScroll: true });
}
