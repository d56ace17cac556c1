// One tensor's magnitudes over time, on a log axis that can mark where a number format runs out.

import { AXIS_HEIGHT, gridLines, linePath, stepMarker, stepTicks } from "./axis.js";
import { html, svg } from "./dom.js";
import { EXACT, recordsBySlot, recordsOf, rmsOf, stepLines } from "./figures.js";
import { whole } from "./format.js";
import { swatch } from "./legend.js";
import { drawLine, nearestPoint, valuesOf } from "./lines.js";
import { logScale } from "./scales.js";
import { Timeline } from "./timeline.js";

const STRIP = 10; // NaN and inf have a strip above the axis, and zero one below
const GAP = 5;
const LABEL_HEIGHT = 12;
// The pointer finds a step of the trace from this far.
const REACH = 4;

/** The RMS before clipping at every step, as a list of one line or none. */
function tracedRms({ traced, lane }) {
  return traced?.size ? [{ ...rmsOf(traced), lane, colour: "colour1" }] : [];
}

/** One axis for all the runs' layers, wide enough to show the lower of the `limits`. */
function magnitudeAxis(layers, height, limits) {
  const sizes = layers.flatMap((layer) => [...layer.figures.absmax, ...valuesOf(tracedRms(layer))]);
  const ends = [
    ...layers.flatMap(({ exponent, octaves }) => (octaves ? [exponent, exponent + octaves] : [])),
    ...new Set(sizes.filter((size) => size > 0).map((size) => Math.floor(Math.log2(size)))),
    ...limits.filter(([, limit]) => limit < 1).map(([, limit]) => Math.log2(limit)),
  ];
  const [low, high] = ends.length ? [Math.min(...ends) - 2, Math.max(...ends) + 3] : [-10, 1];
  const scale = logScale(low * Math.log10(2), high * Math.log10(2));
  const [top, bottom] = [STRIP + GAP, height - AXIS_HEIGHT - STRIP - GAP];
  const at = (place) => bottom - place * (bottom - top);
  const ticks = scale
    .ticks((bottom - top) / 16)
    .map(({ place, label }) => ({ y: at(place), label }));
  return {
    height,
    top,
    bottom,
    ticks,
    y: (magnitude) => at(scale.place(magnitude)),
    limits: limits.filter(([, limit]) => limit < 2 ** high),
    labels: [
      { y: STRIP / 2, label: "NaN, inf" },
      ...ticks.filter(({ y }) => y > top + 4 && y < bottom - 4),
      { y: bottom + GAP + STRIP / 2, label: "0" },
    ],
  };
}

/**
 * The largest share of the tensor's elements in each octave, among the slot's steps. It is NaN
 * where the buckets of a plain histogram were too coarse to tell.
 */
function sharesAt({ shares, octaves }, timeline, slot) {
  const [start, end] = timeline.columns(slot);
  return Array.from({ length: octaves }, (_, octave) => {
    let most = NaN;
    for (let column = start; column < end; column++) {
      const share = shares[column * octaves + octave];
      if (Number.isNaN(most) || share > most) most = share;
    }
    return most;
  });
}

/** Paints the known shares, and returns the outlines of the areas of which nothing is known. */
function paint(canvas, layer, timeline, axis, records) {
  Object.assign(canvas, { width: timeline.width, height: axis.height });
  const context = canvas.getContext("2d");
  const style = getComputedStyle(document.body);
  const [ink, alarm, grey] = ["--accent", "--nonfinite", "--zero"].map((name) =>
    style.getPropertyValue(name),
  );
  const edges = Array.from({ length: layer.octaves + 1 }, (_, i) =>
    Math.round(axis.y(2 ** (layer.exponent + i))),
  );
  const fullest = layer.shares.reduce((most, share) => Math.max(most, share || 0), 0);
  const unknown = timeline.map((slot) => {
    const [left, width] = [timeline.left(slot), timeline.right(slot) - timeline.left(slot)];
    // Even one element leaves a trace.
    const block = (colour, share, top, height) => {
      if (!(share > 0)) return;
      Object.assign(context, { fillStyle: colour, globalAlpha: 0.08 + 0.92 * share ** 0.75 });
      context.fillRect(left, top, width, Math.max(height, 1));
    };
    const shares = sharesAt(layer, timeline, slot);
    shares.forEach((share, i) => {
      block(ink, share / fullest, edges[i + 1], edges[i] - edges[i + 1]);
    });
    const { nonfinite, zeros, count, absmax } = records[slot] ?? {};
    block(alarm, nonfinite, 0, STRIP);
    block(grey, zeros / count, axis.bottom + GAP, STRIP);
    if (!Number.isNaN(zeros)) return [];
    const lowestKnown = shares.findIndex((share) => share >= 0);
    const top = lowestKnown >= 0 ? edges[lowestKnown] : absmax > 0 ? axis.y(absmax) : axis.top;
    return `M${left},${top}h${width}V${axis.bottom + GAP + STRIP}h${-width}z`;
  });
  return unknown.flat();
}

function limitLines({ limits, y }, width) {
  return limits.map(([, limit]) =>
    svg("line", { class: "limit", x1: 0, x2: width + 4, y1: y(limit), y2: y(limit) }),
  );
}

/** The limits' names, for the margin right of the charts. They give way to each other. */
function limitNames({ limits, y }) {
  let top = -Infinity;
  return limits.map(([name, limit]) => {
    top = Math.max(y(limit), top + LABEL_HEIGHT);
    return html("span", { class: "limit-name", style: `top:${top}px` }, name);
  });
}

function chart(layer, axis) {
  const { lane } = layer;
  const timeline = new Timeline(layer, lane);
  const records = recordsBySlot(recordsOf(layer), timeline);
  const traced = tracedRms(layer);
  const canvas = html("canvas");
  const unknown = paint(canvas, layer, timeline, axis, records).join("");
  const { width } = timeline;
  const floor = axis.height - AXIS_HEIGHT;
  const peaks = records.map((one) =>
    one?.absmax > 0 ? [lane.axis.middle(one.step), axis.y(one.absmax)] : null,
  );
  const element = html(
    "div",
    { class: "distribution" },
    svg(
      "svg",
      { height: axis.height, "aria-hidden": "true" },
      [0, floor - STRIP].map((y) => svg("rect", { class: "band", x: 0, y, width, height: STRIP })),
      gridLines(axis.ticks, width),
    ),
    unknown.length > 0 && html("div", { class: "unknown", style: `clip-path:path("${unknown}")` }),
    canvas,
    svg(
      "svg",
      { height: axis.height, role: "img", "aria-label": "Magnitudes over time" },
      stepMarker(lane, 0, floor + 4),
      traced.map((line) => drawLine(line, axis.y)),
      svg("path", { class: "peak", d: linePath(peaks) }),
      limitLines(axis, width),
      stepTicks(lane.axis, floor),
    ),
  );

  function at(x, y) {
    const point = nearestPoint(traced, axis.y, x, y);
    const recorded = records[timeline.slotAt(x)];
    const step = point?.distance < REACH || !recorded ? point?.step : recorded.step;
    if (step === undefined) return undefined;
    // The picked step is known exactly even in a page that has merged it with others.
    const known = step === lane.step ? (layer.exact ?? layer) : layer;
    return { step, steps: `step ${whole(step)}`, lines: stepLines(known, lane, step, EXACT) };
  }
  return { element, at };
}

export const MAGNITUDES = {
  title: "Magnitudes",
  has: (layer) => !layer.sample,
  axis: "Magnitude",
  caption: "of the elements",
  followsClipping: true,
  draw(layers, height, limits) {
    const axis = magnitudeAxis(layers, height, limits);
    return {
      chart: (layer) => chart(layer, axis),
      labels: axis.labels,
      margin: limitNames(axis),
      key: [
        layers.some(({ octaves }) => octaves) && swatch("density", "share of elements"),
        layers.flatMap(recordsOf).some(({ zeros }) => Number.isNaN(zeros)) &&
          swatch("missing", "unknown"),
        swatch("peak", "largest"),
        layers.flatMap(tracedRms).length > 0 && swatch("line colour1", "RMS before clipping"),
      ],
    };
  },
};
