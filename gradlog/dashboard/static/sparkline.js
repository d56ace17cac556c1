// A run's global norm in one line of the table, with a curve for each of its models.

import { fill, svg } from "./dom.js";
import { lanesOf } from "./lanes.js";

const HEIGHT = 24;
const MARGIN = 2;
// A pointer this many pixels from a spike still means the spike.
const REACH = 6;

/** Each point with its place: `x` from 0 to 1, and `y` on a log scale of at least a decade. */
function placed(sparks) {
  const first = Math.min(...sparks.map(({ steps }) => steps[0]));
  const models = sparks.map(({ model, steps }) => ({ name: model, last: steps.at(-1) }));
  const lanes = lanesOf({ first }, models);
  const curves = sparks.map(({ model, steps, norms }, lane) =>
    Array.from(steps, (step, at) => ({
      step,
      model: sparks.length > 1 ? model : undefined,
      shared: lanes[lane].shared(step),
      norm: norms[at],
      bad: !Number.isFinite(norms[at]),
    })),
  );
  const last = Math.max(...curves.flat().map(({ shared }) => shared));
  const logs = curves.flatMap((curve) => curve.map(({ norm }) => Math.log10(norm)));
  const [low, high] = [Math.min, Math.max].map((end) => end(...logs.filter(Number.isFinite)));
  const height = (norm) =>
    norm > 0 ? 0.5 + (Math.log10(norm) - (low + high) / 2) / Math.max(high - low, 1) : 0;
  for (const point of curves.flat()) {
    point.x = first < last ? (point.shared - first) / (last - first) : 0.5;
    point.y = point.bad ? 0 : HEIGHT - MARGIN - height(point.norm) * (HEIGHT - 2 * MARGIN);
  }
  return curves;
}

// A move and a line of no length come first, so that a single point shows as a dot.
const line = (points) => points.map(({ x, y }, at) => (at ? `L${x} ${y}` : `M${x} ${y}h0`)).join("");
const ticks = (points) => points.map(({ x }) => `M${x} ${MARGIN}V${HEIGHT - MARGIN}`).join("");
const highest = (points) => points.reduce((top, one) => (one.y < top.y ? one : top), points[0]);

export function createSparkline() {
  const element = svg("svg", { viewBox: `0 0 1 ${HEIGHT}`, preserveAspectRatio: "none" });
  let points = [];

  return {
    element,

    draw(sparks) {
      const curves = placed(sparks);
      points = curves.flat();
      fill(
        element,
        svg("path", { class: "nan", d: ticks(points.filter(({ bad }) => bad)) }),
        curves.map((curve) => svg("path", { d: line(curve.filter(({ bad }) => !bad)) })),
      );
    },

    /** The first NaN or inf, or else the highest norm. */
    peak: () => highest(points),

    /** The highest of the points near a place on the screen. */
    peakNear(clientX) {
      const { left, width } = element.getBoundingClientRect();
      const distance = ({ x }) => Math.abs(left + x * width - clientX);
      const reach = Math.max(REACH, Math.min(...points.map(distance)));
      return highest(points.filter((point) => distance(point) <= reach));
    },
  };
}
