// The keys that the sidebar lists. They go by the latest view, which the scene may not show yet.

import { ALL_STEPS, showsLayer } from "./fields.js";
import { pickOf, stepOf, stepsShown } from "./lanes.js";
import { clamp } from "./scales.js";
import { Timeline } from "./timeline.js";

const NO_PICK = { layer: undefined, step: undefined, model: undefined };

function moveFocus(item, target, view, change) {
  const items = [...item.closest("[role=tree]").querySelectorAll("[role=treeitem]")];
  const next = items[clamp(target(items.indexOf(item)), 0, items.length - 1)];
  next.focus();
  if (showsLayer(view) && !next.ariaExpanded) change({ layer: next.title });
}

/** The steps to move through, where each is on the shared axis, and which one is picked. */
function cursorOf(scene, view) {
  const lanes = scene.tracks.flatMap((track) => track.lanes);
  const counted = lanes.find(({ model }) => model === view.model) ?? scene.counted;
  const layer = scene.names.includes(view.layer) ? view.layer : scene.view.layer;
  const opened = scene.tracks.map(({ series }) => series.get(layer)).filter(Boolean);
  const lane = opened[0]?.lane ?? counted;
  const steps = stepsShown(
    scene.tracks.map(({ run }) => run),
    view,
  );
  const last = Math.min(Math.ceil(lane.own(steps.to + 1)) - 1, lane.last);
  const step = stepOf(lane, counted, view.step) ?? Math.max(last, Math.floor(lane.own(steps.from)));
  const alike = scene.tracks.map(
    (track) => track.lanes.find(({ model }) => model === lane.model) ?? track.lead,
  );
  const series = opened.length
    ? opened
    : alike.flatMap((one) => one.story.norm.slice(0, 1).map((line) => ({ ...line, lane: one })));
  return { lane, step, steps, series, last: Math.max(...alike.map((one) => one.last)) };
}

/** Each slot's most extreme steps, so that the arrows cannot pass over a spike. */
function stopsOf(series) {
  const timeline = new Timeline(series, series.lane);
  const stops = timeline.map((slot) => {
    const { peak, nonfinite } = timeline.extremes(series, slot);
    return nonfinite === undefined ? [peak] : [peak, nonfinite];
  });
  return [
    ...stops.flat(),
    ...(series.nonfinite ?? []).filter((step) => series.lane.axis.holds(step)),
  ];
}

/** So many steps around one, within those of the runs. */
function around(middle, count, { first, last }) {
  if (count > last - first) return ALL_STEPS;
  const from = clamp(Math.floor(middle - (count - 1) / 2), first, last + 1 - count);
  return { from, to: from + count - 1 };
}

const countOf = ({ from, to }) => to + 1 - from;

/** A zoomed view follows a step that leaves it. */
function moveStep(by, exactly, scene, view) {
  const { lane, step, steps, series, last } = cursorOf(scene, view);
  const inView = (one) => Math.floor(lane.own(steps.from)) <= one && one < lane.own(steps.to + 1);
  const stops = exactly || !inView(step) ? [] : series.flatMap(stopsOf);
  const ahead = stops.filter((stop) => (stop - step) * by > 0).sort((a, b) => (a - b) * by);
  const isAtEnd = by > 0 ? steps.to >= steps.last : steps.from <= steps.first;
  const beyond = stops.length && isAtEnd ? step : step + by * lane.axis.pace;
  const next = ahead[0] ?? clamp(beyond, steps.first, last);
  const followed = inView(next) ? {} : around(lane.shared(next), countOf(steps), steps);
  return { ...pickOf(scene, lane, next), ...followed };
}

function zoom(factor, scene, view) {
  const { lane, step, steps } = cursorOf(scene, view);
  const middle =
    factor > 1 && view.step === undefined ? (steps.from + steps.to) / 2 : lane.shared(step);
  return around(middle, Math.ceil(countOf(steps) * factor), steps);
}

/** `controls` has `change`, `closeLayer` and `focusFilter`. */
export function handleKey(event, scene, view, { change, closeLayer, focusFilter }) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target.matches("input:not([type=checkbox]), select")) return;
  if (document.querySelector(":popover-open")) return;
  const item = event.target.closest("[role=treeitem]");
  const anywhere = {
    "/": focusFilter,
    Escape: () => (showsLayer(view) ? closeLayer() : change(NO_PICK)),
    0: () => change(ALL_STEPS),
    "-": () => change(zoom(2, scene, view)),
    "+": () => change(zoom(0.5, scene, view)),
    ArrowLeft: () => change(moveStep(-1, event.shiftKey, scene, view)),
    ArrowRight: () => change(moveStep(1, event.shiftKey, scene, view)),
  };
  const onRows = item && {
    ArrowUp: () => moveFocus(item, (at) => at - 1, view, change),
    ArrowDown: () => moveFocus(item, (at) => at + 1, view, change),
    Home: () => moveFocus(item, () => 0, view, change),
    End: () => moveFocus(item, () => Infinity, view, change),
    Enter: () => item.click(),
    " ": () => item.click(),
  };
  const action = { ...anywhere, ...onRows }[event.key];
  if (!action) return;
  event.preventDefault();
  action();
}
