// The keys that the sidebar lists.

import { clamp } from "./scales.js";

function moveFocus(item, target, { view }, change) {
  const items = [...item.closest("[role=tree]").querySelectorAll("[role=treeitem]")];
  const next = items[clamp(target(items.indexOf(item)), 0, items.length - 1)];
  next.focus();
  if (view.layer !== undefined && !next.ariaExpanded) change({ layer: next.title });
}

/** The slot of the picked step, or else the last. */
function pickedSlot({ timeline }, { step }) {
  const slot = timeline.slotOf(step);
  return slot < 0 ? timeline.slots - 1 : slot;
}

function moveStep(by, { tracks: [track], view }) {
  const { timeline } = track;
  return { step: timeline.steps(clamp(pickedSlot(track, view) + by, 0, timeline.slots - 1))[0] };
}

function zoomIn({ tracks: [track], view }) {
  const { timeline } = track;
  const slots = Math.ceil(timeline.slots / 2);
  const first = clamp(pickedSlot(track, view) - Math.floor(slots / 2), 0, timeline.slots - slots);
  return { from: timeline.steps(first)[0], to: timeline.steps(first + slots - 1)[1] };
}

function zoomOut({ tracks: [{ run }], view: { from = run.first, to = run.last } }) {
  const margin = Math.ceil((to - from + 1) / 2);
  const wider = { from: Math.max(from - margin, run.first), to: Math.min(to + margin, run.last) };
  return wider.from === run.first && wider.to === run.last ? ALL_STEPS : wider;
}

const ALL_STEPS = { from: undefined, to: undefined };

export function handleKey(event, scene, change, filter) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target.matches("input, select")) return;
  const item = event.target.closest("[role=treeitem]");
  const anywhere = {
    "/": () => filter.focus(),
    Escape: () => change({ layer: undefined, step: undefined }),
    0: () => change(ALL_STEPS),
    "-": () => change(zoomOut(scene)),
  };
  const withSteps = scene.tracks[0].timeline.slots > 0 && {
    ArrowLeft: () => change(moveStep(-1, scene)),
    ArrowRight: () => change(moveStep(1, scene)),
    "+": () => change(zoomIn(scene)),
  };
  const onRows = item && {
    ArrowUp: () => moveFocus(item, (at) => at - 1, scene, change),
    ArrowDown: () => moveFocus(item, (at) => at + 1, scene, change),
    Home: () => moveFocus(item, () => 0, scene, change),
    End: () => moveFocus(item, () => Infinity, scene, change),
    Enter: () => item.click(),
    " ": () => item.click(),
  };
  const action = { ...anywhere, ...withSteps, ...onRows }[event.key];
  if (!action) return;
  event.preventDefault();
  action();
}
