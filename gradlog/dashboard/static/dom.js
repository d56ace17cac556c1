// Builds elements. Strings always become text nodes, so no name is ever read as markup.

const SVG = "http://www.w3.org/2000/svg";

export function html(tag, attributes = {}, ...children) {
  return build(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes = {}, ...children) {
  return build(document.createElementNS(SVG, tag), attributes, children);
}

/** Replaces the children. Arrays are flattened; `null` and `false` are left out. */
export function fill(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) {
    if (child != null && child !== false) element.append(child);
  }
  return element;
}

function build(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  return fill(element, children);
}

/** Calls `draw` only when `inputs` change, so that a live update keeps selected text. */
export function whenChanged(draw) {
  let drawn;
  return (...inputs) => {
    const key = JSON.stringify(inputs);
    if (key !== drawn) draw(...inputs);
    drawn = key;
  };
}
