// The key to a heat map's colours.

import { html } from "./dom.js";

export const swatch = (kind, text) =>
  html("span", {}, html("i", { class: `swatch ${kind}` }), text);

export function colourRamp(scale) {
  const stops = scale.colours().filter((_, level) => level % 15 === 0);
  const gradient = `background:linear-gradient(90deg,${stops.map((colour) => `rgb(${colour})`)})`;
  const beyond = (place) =>
    place === 0 && scale.below ? "≤" : place === 1 && scale.above ? "≥" : "";
  // Both ends are labelled, and evenly spaced ticks between them where the decades allow.
  const all = scale.ticks(Infinity);
  const last = all.length - 1;
  const stride = last / ([4, 5, 3, 2].find((parts) => last % parts === 0) ?? 2);
  const ticks = all.filter((_, at) => at === last || at % Math.ceil(stride) === 0);
  return html(
    "div",
    { class: "ramp" },
    html("div", { style: gradient }),
    ticks.map(({ place, label }) =>
      html("span", { style: `left:${place * 100}%` }, beyond(place) + label),
    ),
  );
}

export function legend(scale, missing) {
  return [
    colourRamp(scale),
    scale.log && swatch("zero", "zero"),
    swatch("nonfinite", "NaN or inf"),
    swatch("missing", missing),
  ];
}
