// The charts that share the step axis.

import { mapCaption, storyCaption } from "./captions.js";
import { fill, html } from "./dom.js";
import { showsLayer } from "./fields.js";
import { createHeatmap } from "./heatmap.js";
import { handleKey } from "./keyboard.js";
import { layOut, pickOf } from "./lanes.js";
import { createLayerView } from "./layer.js";
import { limitsOf } from "./limits.js";
import { watchPointer } from "./pointer.js";
import { reveal } from "./rows.js";
import { drawStory } from "./story.js";
import { Timeline } from "./timeline.js";

/** `filter` is the input that the key `/` goes to. `follow` and `linkTo` are for links. */
export function createCharts({ change, filter, follow, linkTo }) {
  const ruler = html("div", { class: "tracks" });
  const strips = html("div");
  const [above, below] = [html("p", { class: "caption" }), html("p", { class: "caption" })];
  const story = html(
    "div",
    { class: "story", role: "group", "aria-label": "The run over its steps" },
    ruler,
    above,
    strips,
    below,
  );
  const heatmap = createHeatmap(story, { change, pick });
  const layerView = createLayerView({ change, pick, close: closeLayer });
  const element = html("main", {}, heatmap.element, layerView.element);
  const refreshPointer = watchPointer(element, {
    axis: () => scene.axis,
    zoom: (from, to) => change({ from, to }),
  });
  let scene;

  function pick(lane, step, layer) {
    change({ ...(layer !== undefined && { layer }), ...pickOf(scene, lane, step) });
  }

  /** Opens a finding's layer and step, and leaves the zoom as it is. */
  function open({ layer, step, model, metric, panel }) {
    const isShown = layer === undefined || scene.names.includes(layer);
    const toggled = reveal(scene.names, scene.view, layer);
    change({
      layer,
      step,
      model,
      panel,
      toggled,
      ...(isShown ? {} : { metric, filter: undefined }),
    });
  }

  function closeLayer() {
    if (layerView.element.contains(document.activeElement)) heatmap.focusRow(scene.view.layer);
    change({ closed: 1 });
  }

  /** The width of each run's chart. */
  function trackWidth() {
    const [, width] = getComputedStyle(ruler).gridTemplateColumns.split(" ");
    return Math.max(1, Math.floor(parseFloat(width)));
  }

  function layOutSteps() {
    const { tracks, steps } = scene;
    scene.axis = layOut(tracks, steps, trackWidth());
    for (const { lanes, series } of tracks) {
      const timelines = new Map(lanes.map((lane) => [lane, new Timeline(lane.flow, lane)]));
      for (const one of series.values()) one.timeline = timelines.get(one.lane);
    }
  }

  return {
    element,
    seekLayer: heatmap.seekLayer,

    /** `view` is the latest that was asked for, which the scene may not show yet. */
    handleKey(event, view) {
      const controls = { change, closeLayer, focusFilter: () => filter.focus() };
      if (scene) handleKey(event, scene, view, controls);
    },

    draw(next) {
      scene = next;
      layerView.element.hidden = !showsLayer(scene.view);
      element.classList.toggle("has-limits", limitsOf(scene).length > 0);
      layOutSteps();
      fill(above, storyCaption(scene));
      fill(below, mapCaption(scene));
      drawStory(strips, scene, { pick, open, follow, linkTo });
      // The rows get the height that the layer view leaves.
      if (!layerView.element.hidden) layerView.draw(scene);
      heatmap.draw(scene);
      refreshPointer();
    },
  };
}
