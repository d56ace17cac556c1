// Keeps the keyboard's place when what had the focus is redrawn, hidden or disabled.

// No menu or field is among these, since there the arrow keys would change a value.
const HARMLESS = "a[href], button, summary, [tabindex='0']";

const usable = (element) => element.checkVisibility() && !element.disabled;

/**
 * Calls `draw`. A focus that this takes away goes to the control with the same `data-key`, or else
 * to the first in the nearest part of the page that is left.
 */
export function keepingFocus(draw) {
  const focused = document.activeElement;
  const parts = [];
  for (let part = focused.parentElement; part; part = part.parentElement) parts.push(part);
  draw();
  const now = document.activeElement;
  if (focused === document.body || (now !== document.body && usable(now))) return;
  const nearest = (selector) =>
    parts.flatMap((part) => [...part.querySelectorAll(selector)]).find(usable);
  const { key } = focused.dataset;
  const twin = key && nearest(`[data-key=${CSS.escape(key)}]`);
  (twin || nearest(HARMLESS))?.focus({ preventScroll: true });
}
