// The one tooltip, kept inside the window.

import { fill, html } from "./dom.js";

const OFFSET = 14;
const element = html("div", { class: "tooltip", role: "tooltip", hidden: "" });

/** `lines` are pairs of a label and a value. */
export function showTooltip({ clientX, clientY }, { title, subtitle, lines }) {
  fill(
    element,
    html("strong", {}, title),
    html("p", {}, subtitle),
    html(
      "dl",
      {},
      lines.map(([label, value]) => [html("dt", {}, label), html("dd", {}, value)]),
    ),
  );
  if (!element.isConnected) document.body.append(element);
  element.hidden = false;
  const beside = (at, size, room) =>
    Math.max(0, at + OFFSET + size > room ? at - OFFSET - size : at + OFFSET);
  element.style.left = `${beside(clientX, element.offsetWidth, innerWidth)}px`;
  element.style.top = `${beside(clientY, element.offsetHeight, innerHeight)}px`;
}

export function hideTooltip() {
  element.hidden = true;
}
