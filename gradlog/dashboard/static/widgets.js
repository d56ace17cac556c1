// The sidebar's controls. Each has a key, by which it keeps its state and focus when redrawn.

import { fill, html } from "./dom.js";

const unfolded = new Map();

/** A link that a plain click follows in place, and that can be copied or opened in a new tab. */
export function link({ key, href, follow }, ...children) {
  const onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    follow();
  };
  return html("a", { href, onclick, "data-key": key }, children);
}

/** `content` is called on unfolding, since a frozen model may list thousands of names. */
export function unfolding(key, summary, content, startsOpen = false) {
  const open = unfolded.get(key) ?? startsOpen;
  const body = html("div", {}, open && content());
  const ontoggle = ({ target }) => {
    unfolded.set(key, target.open);
    if (target.open && !body.firstChild) fill(body, content());
  };
  return html(
    "details",
    { ontoggle, open: open && "" },
    html("summary", { "data-key": key }, summary),
    body,
  );
}

export function nameList(key, summary, names) {
  const items = () => names.map((name) => html("li", {}, name));
  return unfolding(key, summary, () => html("ul", { class: "names" }, items()));
}
