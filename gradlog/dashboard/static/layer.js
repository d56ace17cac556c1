// The layer view, below the heat map and on its step axis.

import { sideLabels } from "./axis.js";
import { drawDistribution, limitNames, magnitudeAxis } from "./distribution.js";
import { fill, html, nameText, whenChanged } from "./dom.js";
import { FIGURES, figuresBySlot } from "./figures.js";
import { counted, runLabel, stepRange, whole } from "./format.js";
import { followPointer } from "./pointer.js";
import { Timeline } from "./timeline.js";

function figureTable(sides, step) {
  const columns = sides.map(
    ({ timeline, figures }) =>
      figures[timeline.slotOf(step)] ?? (step === undefined ? figures.findLast(Boolean) : null),
  );
  const line = (label, cell) =>
    html(
      "tr",
      {},
      html("th", { scope: "row" }, label),
      columns.map((one) => html("td", {}, one ? cell(one, 3) : "–")),
    );
  return html(
    "table",
    { class: "figures" },
    sides.length > 1 &&
      html(
        "tr",
        {},
        html("td"),
        sides.map(({ run }) =>
          html("th", { scope: "col", title: run.name }, nameText(runLabel(run.name))),
        ),
      ),
    line("Step", (one) => whole(one.step)),
    FIGURES.map(([label, cell]) => line(label, cell)),
  );
}

function describe(name, { run, timeline, figures }, slot) {
  const one = figures[slot];
  const [first, last] = timeline.steps(slot);
  const steps = stepRange(first, last);
  return {
    title: name,
    subtitle: `${runLabel(run.name)}, ${one && first < last ? `step ${whole(one.step)} of ${steps}` : steps}`,
    lines: one ? FIGURES.map(([label, cell]) => [label, cell(one, 7)]) : [["Not logged", ""]],
  };
}

export function createLayerView(change) {
  const title = html("h2");
  const charts = html("div", { class: "tracks" });
  const close = html(
    "button",
    {
      class: "close",
      "aria-label": "Close the layer view",
      title: "Close (Esc)",
      onclick: () => change({ layer: undefined, step: undefined }),
    },
    "×",
  );
  const key = html(
    "div",
    { class: "key" },
    html("span", {}, html("i", { class: "swatch density" }), "share of elements"),
    html("span", {}, html("i", { class: "swatch peak" }), "largest"),
  );
  const element = html(
    "section",
    { class: "layer", "aria-label": "Layer view", hidden: "" },
    html("header", {}, title, key, close),
    charts,
  );
  const retitle = whenChanged((name, detail) =>
    fill(title, nameText(name), html("small", {}, detail)),
  );

  return {
    element,
    draw({ tracks, view, metric }) {
      const layers = tracks.map(({ layer }) => layer).filter(Boolean);
      const axis = magnitudeAxis(layers, charts.clientHeight);
      const sides = tracks.map(({ run, layer, timeline: shared }) => {
        if (!layer) return { run, timeline: shared, figures: [] };
        const timeline = new Timeline(layer, view, shared.width);
        return { run, layer, timeline, figures: figuresBySlot(layer, timeline, view.step) };
      });
      const chart = (side) => {
        const { layer, timeline, figures } = side;
        if (!layer)
          return html("p", { class: "absent" }, `No ${metric.subject} of this name in this run.`);
        const plot = drawDistribution(layer, timeline, axis, figures, view.step);
        followPointer(plot, {
          timeline: () => timeline,
          describe: (slot) => describe(view.layer, side, slot),
          pick: (slot) => change({ step: figures[slot]?.step ?? timeline.steps(slot)[0] }),
          change,
        });
        return plot;
      };
      const size = sides.flatMap(({ figures }) => figures).find(Boolean)?.count;
      retitle(
        view.layer,
        `${metric.subject} magnitudes${size ? `, ${counted(size, "element")}` : ""}`,
      );
      const side = html(
        "div",
        { class: "side" },
        figureTable(sides, view.step),
        layers.length > 0 && sideLabels(axis.labels),
      );
      fill(charts, side, sides.map(chart), layers.length > 0 && limitNames(axis));
    },
  };
}
