// What the pointer does on any chart: hover for figures, click to pick a step, drag to zoom.

import { html } from "./dom.js";
import { hideTooltip, showTooltip } from "./tooltip.js";

const SHORTEST_DRAG = 6;
const brush = html("div", { class: "brush" });

// On the window, because a live update may replace the chart that is under the pointer.
addEventListener("pointerover", hideTooltip);
for (const type of ["pointerup", "pointercancel"]) addEventListener(type, () => brush.remove());

/**
 * `timeline()` gives the chart's present timeline, `describe(slot, y)` a tooltip.
 * A click calls `pick(slot, y)`, and a drag `change`.
 */
export function followPointer(element, { timeline, describe, pick, change }) {
  let pressedAt = null;
  const locate = (event) => {
    const { left, top, height } = element.getBoundingClientRect();
    const x = event.clientX - left;
    const y = Math.min(Math.max(Math.floor(event.clientY - top), 0), Math.floor(height) - 1);
    return {
      x,
      y,
      left,
      slot: timeline().slotAt(x),
      dragged: Math.abs(x - (pressedAt ?? x)) > SHORTEST_DRAG,
    };
  };

  element.addEventListener("pointerdown", (event) => {
    if (event.button !== 0 || !timeline().slots) return;
    pressedAt = locate(event).x;
    element.setPointerCapture(event.pointerId);
  });
  element.addEventListener("pointermove", (event) => {
    if (!timeline().slots) return;
    const { x, y, left, slot, dragged } = locate(event);
    if (dragged) {
      const end = Math.min(Math.max(x, 0), timeline().width);
      const { top, height } = element.closest("main").getBoundingClientRect();
      const box = {
        top,
        height,
        left: left + Math.min(end, pressedAt),
        width: Math.abs(end - pressedAt),
      };
      for (const [side, size] of Object.entries(box)) brush.style[side] = `${size}px`;
      document.body.append(brush);
      hideTooltip();
    } else {
      showTooltip(event, describe(slot, y));
    }
  });
  element.addEventListener("pointerup", (event) => {
    if (pressedAt === null) return;
    const { y, slot, dragged } = locate(event);
    const steps = [slot, timeline().slotAt(pressedAt)].flatMap((end) => timeline().steps(end));
    pressedAt = null;
    hideTooltip();
    if (dragged) change({ from: Math.min(...steps), to: Math.max(...steps) });
    else pick(slot, y);
  });
  element.addEventListener("pointerleave", hideTooltip);
  element.addEventListener("pointercancel", () => (pressedAt = null));
}
