// A panel of the layer view that draws a few lines on one scale.

import { AXIS_HEIGHT, gridLines, stepMarker, stepTicks } from "./axis.js";
import { svg } from "./dom.js";
import { swatch } from "./legend.js";
import { colourOf, drawLine, nearestPoint, stepText, valuesOf, valueText } from "./lines.js";
import { fittedScale } from "./scales.js";

const PADDING = 8;

/** `ownLines(layer)` gives a layer's lines, and `name` is the chart's class. */
export const linePanel = ({ name, description, ownLines, ...wording }) => ({
  ...wording,
  has: (layer) => ownLines(layer).length > 0,
  draw(layers, height) {
    const names = [...new Set(layers.flatMap(ownLines).map(({ label }) => label))];
    const linesOf = (layer) =>
      ownLines(layer).map((line) => ({
        ...line,
        lane: layer.lane,
        colour: colourOf(line.label, names),
      }));
    const scale = fittedScale(valuesOf(layers.flatMap(linesOf)), 1);
    const floor = height - AXIS_HEIGHT;
    const heightOf = (place) => floor - PADDING - place * (floor - 2 * PADDING);
    const y = (value) => heightOf(scale.place(value));
    const labels = scale.ends.map(({ place, label }) => ({ y: heightOf(place), label }));

    function chart(layer) {
      const { lane } = layer;
      const lines = linesOf(layer);
      const element = svg(
        "svg",
        { class: name, height, role: "img", "aria-label": description },
        gridLines(labels, lane.axis.width),
        stepMarker(lane, 0, floor + 4),
        lines.map((line) => drawLine(line, y, floor)),
        stepTicks(lane.axis, floor),
      );
      function at(...point) {
        const { line, step } = nearestPoint(lines, y, ...point) ?? {};
        const values = () => lines.map((one) => [one.label, valueText(one, step)]);
        return line && { step, steps: stepText(line, step), lines: values() };
      }
      return { element, at };
    }
    return {
      chart,
      labels,
      key: names.map((name) => swatch(`line ${colourOf(name, names)}`, name)),
    };
  },
});
