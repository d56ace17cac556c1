// The layer view, below the heat map and on its step axis.

import { sideLabels } from "./axis.js";
import { recordMoment } from "./captions.js";
import { MAGNITUDES } from "./distribution.js";
import { fill, html, whenChanged } from "./dom.js";
import { figureTable, nearestRecord, recordsOf } from "./figures.js";
import { counted, whole } from "./format.js";
import { runLabel } from "./labels.js";
import { limitsOf } from "./limits.js";
import { LOSSES } from "./losses.js";
import { followPointer } from "./pointer.js";
import { SAMPLE } from "./sample.js";
import { SLICES } from "./slices.js";

// A panel has the name of its vertical `axis`, and a `caption` that goes on from it. Its
// `draw(layers, height, limits)` gives its `key`, its side `labels`, and `chart(layer)`. That
// gives an `element` and `at(x, y)`, which has the `step` at a point and its tooltip's parts.
const PANELS = { magnitudes: MAGNITUDES, slices: SLICES, losses: LOSSES, sample: SAMPLE };

export function createLayerView({ change, pick, close }) {
  let scene;
  let exact = false;
  let toNearest;

  const title = html("h2");
  const tabs = Object.entries(PANELS).map(([panel, { title: text }]) =>
    html("button", { value: panel, onclick: () => change({ panel }) }, text),
  );
  const digits = html(
    "button",
    {
      onclick() {
        exact = !exact;
        draw(scene);
      },
    },
    "Exact figures",
  );
  const limits = html(
    "button",
    {
      title: "Mark the smallest and largest values that float16 and float8 can hold",
      onclick: () => change({ limits: scene.view.limits ? undefined : "all" }),
    },
    "Format limits",
  );
  const caption = html("p", { class: "caption" });
  const key = html("div", { class: "key" });
  const closer = html(
    "button",
    { class: "close", "aria-label": "Close the layer view", title: "Close (Esc)", onclick: close },
    "×",
  );
  const table = html("div");
  const nearest = html("button", { onclick: () => toNearest() });
  const notes = html("span");
  const readout = html(
    "div",
    { class: "readout", tabindex: 0, role: "group", "aria-label": "Figures" },
    table,
    html("p", { class: "caption" }, notes, nearest),
  );
  const about = html("div", { class: "about" }, caption, key);
  const side = html("div", { class: "side" });
  const charts = html("div", { class: "tracks" }, about, side);
  const element = html(
    "section",
    { class: "layer", "aria-label": "Layer view", hidden: "" },
    html("header", {}, title, html("div", { class: "buttons" }, tabs, digits, limits), closer),
    readout,
    charts,
  );
  const retitle = whenChanged((name, detail) =>
    fill(title, html("span", { class: "name" }, name), html("small", {}, detail)),
  );

  function drawFigures(layers, panel) {
    digits.ariaPressed = exact;
    const figures = figureTable(scene.tracks, panel, exact);
    const steps = layers.map(nearestRecord);
    const isLacking = steps.length > 0 && !steps.includes(undefined);
    const lack = isLacking ? ["This step was not logged in full."] : [];
    fill(table, figures.table);
    fill(notes, [...figures.notes, ...lack].join(" "));
    nearest.hidden = !isLacking;
    if (!isLacking) return;
    fill(nearest, `Go to step ${whole(steps[0])}`);
    toNearest = () => pick(layers[0].lane, steps[0]);
  }

  function draw(next) {
    scene = next;
    const { tracks, view, metric } = scene;
    const layers = tracks.map(({ layer }) => layer).filter(Boolean);
    const offered = Object.keys(PANELS).filter((name) => layers.some(PANELS[name].has));
    const panel = offered.includes(view.panel) ? view.panel : (offered[0] ?? "magnitudes");
    for (const tab of tabs) {
      tab.hidden = offered.length < 2 || !offered.includes(tab.value);
      tab.ariaPressed = tab.value === panel;
    }
    const size = layers.flatMap(recordsOf)[0]?.count;
    const detail = size ? counted(size, "element") : layers.some(SAMPLE.has) && "from a sample";
    retitle(view.layer, [metric.subject, detail].filter(Boolean).join(", "));
    drawFigures(layers, panel);
    limits.hidden = panel !== "magnitudes";
    limits.ariaPressed = Boolean(view.limits);

    const shown = layers
      .filter(PANELS[panel].has)
      .filter(({ lane }) => !lane.flow.unreached.includes(view.layer));
    const { axis, caption: text, followsClipping } = PANELS[panel];
    const isGradient = followsClipping && metric.subject === "gradient";
    const moment = isGradient ? `, ${recordMoment(shown.map(({ lane }) => lane))}` : "";
    fill(caption, shown.length > 0 && [html("b", {}, axis), ` ${text}${moment}`]);
    const drawn = shown.length ? PANELS[panel].draw(shown, side.clientHeight, limitsOf(scene)) : {};
    const chart = ({ run, layer, unreached }) => {
      if (unreached.has(view.layer))
        return html("p", { class: "absent" }, "No logged step gave this tensor a gradient.");
      if (!shown.includes(layer)) {
        const what = layer ? panel : `${metric.subject} of this name`;
        return html("p", { class: "absent" }, `No ${what} in this run.`);
      }
      const { element: plot, at } = drawn.chart(layer);
      return followPointer(plot, {
        describe(x, y) {
          const { steps, lines } = at(x, y) ?? {};
          return lines && { title: view.layer, subtitle: `${runLabel(run.name)}, ${steps}`, lines };
        },
        pick: (x, y) => pick(layer.lane, at(x, y)?.step ?? layer.lane.axis.stepAt(x)),
      });
    };
    fill(key, drawn.key);
    fill(side, sideLabels(drawn.labels ?? []), html("span", { class: "side-label across" }, "step"));
    while (side.nextSibling) side.nextSibling.remove();
    charts.append(...tracks.map(chart), ...(drawn.margin ?? []));
  }

  return { element, draw };
}
