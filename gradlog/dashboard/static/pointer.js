// What the pointer does on any chart: hover for figures, click to pick a step, drag to zoom.
//
// A live run replaces charts under the pointer, so the window listens and keeps the state.

import { html } from "./dom.js";
import { clamp } from "./scales.js";
import { hideTooltip, showTooltip } from "./tooltip.js";

const SHORTEST_DRAG = 6;
const charts = new WeakMap();

/** `describe(x, y)` gives a tooltip or nothing, and a click calls `pick(x, y)`. */
export function followPointer(element, { describe, pick }) {
  element.classList.add("chart");
  charts.set(element, { describe, pick });
  return element;
}

function chartAt({ clientX, clientY }) {
  const element = document.elementFromPoint(clientX, clientY)?.closest(".chart");
  if (!element) return undefined;
  const { left, top, height } = element.getBoundingClientRect();
  const y = clamp(Math.floor(clientY - top), 0, Math.floor(height) - 1);
  return { ...charts.get(element), left, x: clientX - left, y };
}

/**
 * `axis()` gives the shared step axis, and a drag across `area` calls `zoom(from, to)`.
 * Returns a function to call after each drawing.
 */
export function watchPointer(area, { axis, zoom }) {
  const brush = html("div", { class: "brush" });
  let pointer;
  let press;

  function refresh() {
    if (press?.dragged) {
      const { top, height } = area.getBoundingClientRect();
      // The drag began at a step, which moves when the run grows.
      const ends = [axis().left(press.place), clamp(pointer.clientX - press.left, 0, axis().width)];
      const width = Math.abs(ends[1] - ends[0]);
      const box = { top, height, width, left: press.left + Math.min(...ends) };
      for (const [side, size] of Object.entries(box)) brush.style[side] = `${size}px`;
      document.body.append(brush);
      return hideTooltip();
    }
    brush.remove();
    const chart = pointer && chartAt(pointer);
    const described = chart?.describe(chart.x, chart.y);
    if (described) showTooltip(pointer, described);
    else hideTooltip();
  }

  function forget() {
    pointer = press = undefined;
    refresh();
  }

  addEventListener("pointerdown", (event) => {
    const chart = event.button === 0 && chartAt(event);
    if (!chart) return;
    const { start, end, width } = axis();
    press = { event, left: chart.left, place: start + (chart.x / width) * (end - start) };
    area.setPointerCapture(event.pointerId);
  });
  addEventListener("pointermove", (event) => {
    pointer = event;
    if (press) press.dragged ||= Math.abs(event.clientX - press.event.clientX) > SHORTEST_DRAG;
    refresh();
  });
  addEventListener("pointerup", (event) => {
    if (!press) return;
    const { dragged, place, left } = press;
    const chart = chartAt(press.event);
    forget();
    const steps = [Math.floor(place), axis().stepAt(event.clientX - left)];
    if (dragged) zoom(Math.min(...steps), Math.max(...steps));
    else chart?.pick(chart.x, chart.y);
  });
  addEventListener("pointercancel", forget);
  document.documentElement.addEventListener("pointerleave", () => press || forget());
  return refresh;
}
