// One tensor's magnitudes over time, on a log axis that marks where fp16 and fp8 run out.

import { AXIS_HEIGHT, gridLines, linePath, stepAxis, stepMarker } from "./axis.js";
import { html, svg } from "./dom.js";
import { logScale } from "./scales.js";

// The smallest positive and the largest value of each format. fp8 e5m2 ends at 57,344, which on
// this axis is where fp16 does.
const FLOORS = [
  ["fp8 e4m3 min", 2 ** -9],
  ["fp8 e5m2 min", 2 ** -16],
  ["fp16 min", 2 ** -24],
];
const CEILINGS = [
  ["fp16 max", 65504],
  ["fp8 e4m3 max", 448],
];

const STRIP = 10; // NaN and inf have a strip above the axis, and zero one below
const GAP = 5;
const LABEL_HEIGHT = 12;

/** One axis for all the runs' layers, wide enough to show the formats' lower limits. */
export function magnitudeAxis(layers, height) {
  const ends = layers
    .filter((layer) => layer.octaves)
    .flatMap((layer) => [layer.exponent, layer.exponent + layer.octaves]);
  const [low, high] = [Math.min(...ends, -24) - 1, Math.max(...ends, -9) + 2];
  const scale = logScale(low * Math.log10(2), high * Math.log10(2));
  const [top, bottom] = [STRIP + GAP, height - AXIS_HEIGHT - STRIP - GAP];
  const at = (place) => bottom - place * (bottom - top);
  const ticks = scale
    .ticks((bottom - top) / 24)
    .map(({ place, label }) => ({ y: at(place), label }));
  return {
    height,
    top,
    bottom,
    ticks,
    y: (magnitude) => at(scale.place(magnitude)),
    limits: [...CEILINGS, ...FLOORS].filter(([, limit]) => limit < 2 ** high),
    labels: [
      { y: STRIP / 2, label: "NaN, inf" },
      ...ticks.filter(({ y }) => y > top + 4 && y < bottom - 4),
      { y: bottom + GAP + STRIP / 2, label: "0" },
    ],
  };
}

/** The largest share of the tensor's elements in each octave, among the slot's steps. */
export function sharesAt({ shares, octaves }, timeline, slot) {
  const [start, end] = timeline.columns(slot);
  return Array.from({ length: octaves }, (_, octave) => {
    let most = 0;
    for (let column = start; column < end; column++)
      most = Math.max(most, shares[column * octaves + octave]);
    return most;
  });
}

function paint(canvas, layer, timeline, axis, figures) {
  Object.assign(canvas, { width: timeline.width, height: axis.height });
  const context = canvas.getContext("2d");
  const style = getComputedStyle(document.body);
  const [ink, alarm, grey] = ["--accent", "--nonfinite", "--zero"].map((name) =>
    style.getPropertyValue(name),
  );
  const edges = Array.from({ length: layer.octaves + 1 }, (_, i) =>
    Math.round(axis.y(2 ** (layer.exponent + i))),
  );
  const fullest = layer.shares.reduce((most, share) => Math.max(most, share), 0);
  for (let slot = 0; slot < timeline.slots; slot++) {
    const left = timeline.left(slot);
    // Even one element leaves a trace.
    const block = (colour, share, top, height) => {
      if (!(share > 0)) return;
      Object.assign(context, { fillStyle: colour, globalAlpha: 0.08 + 0.92 * share ** 0.75 });
      context.fillRect(left, top, timeline.left(slot + 1) - left, Math.max(height, 1));
    };
    sharesAt(layer, timeline, slot).forEach((share, i) =>
      block(ink, share / fullest, edges[i + 1], edges[i] - edges[i + 1]),
    );
    const { nans, infs, zeros, count } = figures[slot] ?? {};
    block(alarm, Math.sign(nans + infs), 0, STRIP);
    block(grey, zeros / count, axis.bottom + GAP, STRIP);
  }
}

function limitLines({ limits, y }, width) {
  return limits.map(([, limit]) =>
    svg("line", { class: "limit", x1: 0, x2: width + 4, y1: y(limit), y2: y(limit) }),
  );
}

/** The limits' names, for the margin right of the charts. They give way to each other. */
export function limitNames({ limits, y }) {
  let top = -Infinity;
  return limits.map(([name, limit]) => {
    top = Math.max(y(limit), top + LABEL_HEIGHT);
    return html("span", { class: "limit-name", style: `top:${top}px` }, name);
  });
}

/** `figures` holds the figures of each slot, and null where the tensor was not logged. */
export function drawDistribution(layer, timeline, axis, figures, step) {
  const canvas = html("canvas");
  paint(canvas, layer, timeline, axis, figures);
  const { width } = timeline;
  const floor = axis.height - AXIS_HEIGHT;
  const peaks = figures.map((one, slot) =>
    one?.absmax > 0 ? [timeline.middle(slot), axis.y(one.absmax)] : null,
  );
  return html(
    "div",
    { class: "distribution" },
    svg(
      "svg",
      { height: axis.height, "aria-hidden": "true" },
      [0, floor - STRIP].map((y) => svg("rect", { class: "strip", x: 0, y, width, height: STRIP })),
      gridLines(axis.ticks, width),
    ),
    canvas,
    svg(
      "svg",
      { height: axis.height, role: "img", "aria-label": "Magnitudes over time" },
      svg("path", { class: "peak", d: linePath(peaks) }),
      stepMarker(timeline, step, 0, floor + 4),
      limitLines(axis, width),
      stepAxis(timeline, floor),
    ),
  );
}
