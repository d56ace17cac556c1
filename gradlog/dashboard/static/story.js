// The run's story above the heat map: its findings, a strip for each series, and the step axis.

import { AXIS_HEIGHT, gridLines, sideLabels, stepMarker, stepTicks } from "./axis.js";
import { differenceMark, differenceRow } from "./difference.js";
import { fill, html, svg } from "./dom.js";
import { counted, lossScale, whole } from "./format.js";
import { runLabel, runText } from "./labels.js";
import {
  colourOf,
  drawLine,
  drawOtherLine,
  nearestPoint,
  stepText,
  valuesOf,
  valueText,
} from "./lines.js";
import { findingMarks } from "./marks.js";
import { followPointer } from "./pointer.js";
import { fittedScale, ratioLineScale } from "./scales.js";

// A strip turns to a log scale when its values are `spread` times apart.
const STRIPS = [
  { key: "loss", title: "Loss", spread: 20 },
  { key: "lr", title: "Learning rate", spread: Infinity },
  { key: "loss_scale", title: "Loss scale", spread: 1, format: lossScale },
  { key: "norm", title: "Global norm", spread: 1 },
  { key: "ratio", title: "Over the other run" },
];
const PADDING = 4;
const ROOM_FOR_BOTH_ENDS = 26;

/**
 * A track's lines in one strip. `exact` is the same line at the picked step, and a line of greater
 * `depth` lies further back. The norm before clipping thus shows only where it was cut.
 */
function linesOf({ lanes, scalars }, { key, tag }) {
  if (tag !== undefined) return scalars.has(tag) ? [{ ...scalars.get(tag), depth: 0 }] : [];
  return lanes.flatMap((lane) =>
    (lane.story[key] ?? []).map((line, at, all) => ({
      ...line,
      lane,
      label: [lanes.length > 1 && lane.model, line.label].filter(Boolean).join(" "),
      exact: lane.exact?.[key][at],
      depth: key === "norm" ? all.length - 1 - at : at,
    })),
  );
}

const labelsOf = (lines) => [...new Set(lines.map(({ label }) => label))];
const frontFirst = (lines) => lines.toSorted((a, b) => a.depth - b.depth);

/** The strips that have data, each with the lines of every track. A label has one colour. */
function stripsOf({ tracks, scalars }) {
  const own = scalars.map((tag) => ({ key: "scalar", tag, title: tag, spread: 20 }));
  return [...own, ...STRIPS].flatMap((strip) => {
    const sides = tracks.map((track) => linesOf(track, strip));
    const labels = labelsOf(sides.flat());
    const colour = (label) => colourOf(label, labelsOf(frontFirst(sides.flat())));
    for (const line of sides.flat()) line.colour = colour(line.label);
    return labels.length ? [{ ...strip, labels, colour, sides }] : [];
  });
}

/** A line's value at the picked step. */
function reading(line, format) {
  return line ? valueText(line.exact, line.lane.step, format) : "–";
}

function stripKey({ title, labels, colour, sides, format }, { tracks, view }) {
  const lineOf = (lines, label) => lines.find((one) => one.label === label);
  const values = (label) =>
    view.step !== undefined &&
    html("data", {}, sides.map((lines) => reading(lineOf(lines, label), format)).join(" | "));
  // A run's only line needs no key, unless the other run has several. It then goes by its run.
  const keyed = labels.some(Boolean) ? labels : [];
  const text = (label) =>
    label || runLabel(tracks[sides.findIndex((lines) => lineOf(lines, label))].run.name);
  return html(
    "div",
    { class: "side" },
    html("h3", { title }, html("span", {}, title), !keyed.length && values("")),
    keyed.map((label) =>
      html(
        "p",
        { title: text(label) },
        html("i", { class: `swatch line ${colour(label)}` }),
        html("span", {}, text(label)),
        values(label),
      ),
    ),
  );
}

/** The other run's lines, to lay over one run's. Its norm after clipping would only crowd them. */
function otherLines({ key, sides }, side) {
  if (key === "ratio") return [];
  const lines = sides[1 - side] ?? [];
  return lines.filter(({ label }) => key !== "norm" || !label.endsWith("after clipping"));
}

function drawStrip(element, strip, scene, pick) {
  const { tracks } = scene;
  const height = element.clientHeight;
  const values = valuesOf(strip.sides.flat());
  const scale =
    strip.key === "ratio"
      ? ratioLineScale(values)
      : fittedScale(values, strip.spread, strip.format);
  const at = (place) => height - PADDING - place * (height - 2 * PADDING);
  const y = (value) => at(scale.place(value));
  const ends = scale.ends.map(({ place, label }) => ({ y: at(place), label }));
  const guides = (scale.guides ?? []).map((value) => ({ y: y(value) }));
  element.firstChild.append(...sideLabels(height < ROOM_FOR_BOTH_ENDS ? ends.slice(-1) : ends));

  strip.sides.forEach((lines, side) => {
    const { run, lead } = tracks[side];
    const plot = svg(
      "svg",
      {
        class: "plot",
        height,
        role: "img",
        "aria-label": `${strip.title} of ${runLabel(run.name)}`,
      },
      gridLines(guides, lead.axis.width),
      differenceMark(scene, tracks[side], height),
      stepMarker(lead, 0, height),
      frontFirst(lines)
        .reverse()
        .map((line) => drawLine(line, y, height)),
      otherLines(strip, side).map((line) => drawOtherLine(line, y)),
    );
    const nearest = (...point) => nearestPoint(lines, y, ...point);
    followPointer(plot, {
      describe(...point) {
        const { line, step } = nearest(...point) ?? {};
        return (
          line && {
            title: strip.title,
            subtitle: `${runLabel(run.name)}, ${stepText(line, step)}`,
            lines: lines
              .filter(({ lane }) => lane === line.lane)
              .map((one) => [one.label || strip.title, valueText(one, step, strip.format)]),
          }
        );
      },
      pick(...point) {
        const { line, step } = nearest(...point) ?? {};
        if (line) pick(line.lane, step);
      },
    });
    element.append(plot);
  });
}

function titles({ tracks }) {
  const title = ({ run, lanes }) => {
    const inView = lanes.some((lane) =>
      lane.story.norm.some((line) => lane.axis.columns(line).length),
    );
    const detail = inView ? counted(run.steps, "logged step") : "no steps in this range";
    return html("h2", {}, runText(run.name), html("small", {}, detail));
  };
  const key = html("p", {}, html("i", { class: "swatch other" }), html("span", {}, "the other run"));
  const side = html("div", { class: "side" }, tracks.length > 1 && key);
  return html("div", { class: "tracks titles" }, side, tracks.map(title));
}

/** One axis, and another for each model that is stretched along it. */
function axes({ tracks }) {
  const stretched = tracks.flatMap(({ lanes }) => lanes.filter((lane) => lane.stretched));
  const row = (lanes) => {
    const { model, step } = lanes.find(Boolean);
    const whose = stretched.length && model ? ` of ${model}` : "";
    return html(
      "div",
      { class: "tracks steps" },
      html(
        "p",
        {},
        step === undefined ? `step${whose}` : html("b", {}, `step ${whole(step)}${whose}`),
      ),
      lanes.map((lane) =>
        svg("svg", { height: AXIS_HEIGHT, "aria-hidden": "true" }, lane && stepTicks(lane.axis, 0)),
      ),
    );
  };
  const models = [...new Set(stretched.map(({ model }) => model))];
  return [
    row(tracks.map(({ lead }) => lead)),
    models.map((model) =>
      row(tracks.map(({ lanes }) => lanes.find((lane) => lane.model === model))),
    ),
  ];
}

/** `pick(lane, step)` picks a step, and `open(link)` opens a finding. `links` is for the rest. */
export function drawStory(element, scene, { pick, open, ...links }) {
  const strips = stripsOf(scene);
  const rows = strips.map((strip) =>
    html("div", { class: `tracks strip ${strip.key}-strip` }, stripKey(strip, scene)),
  );
  const marks = findingMarks(scene, open);
  fill(element, differenceRow(scene, links), titles(scene), marks, rows, axes(scene));
  for (const [at, strip] of strips.entries()) drawStrip(rows[at], strip, scene, pick);
}
