// The lines that say what a panel shows.

import { html } from "./dom.js";
import { runLabel } from "./labels.js";

const BEFORE = "before clipping";
const AFTER = "after any clipping";

/** When the gradients in the records of some lanes were read. Of one logged by hand it is unknown. */
export function recordMoment(lanes) {
  const all = (moment) => lanes.every(({ moments }) => moments.includes(moment));
  return all("update") ? AFTER : all("backward") ? BEFORE : "as logged";
}

/** Whether a lane's gradients are known only from after clipping. Their labels then say so. */
export const lacksUnclipped = (lane) =>
  lane.flow.kind === "gradient" && !lane.hasTrace && recordMoment([lane]) === AFTER;

/** `describe(track)` once if the runs agree, and else for each. */
function byRun(tracks, describe) {
  const texts = tracks.map(describe);
  if (new Set(texts).size === 1) return texts[0];
  return texts.map((text, side) => `${text} in ${runLabel(tracks[side].run.name)}`).join("; ");
}

export function storyCaption({ tracks }) {
  const whose = tracks.length > 1 ? "Both runs" : "The whole model";
  return [html("b", {}, whose), " by step. Click to pick a step, and drag to zoom."];
}

export function mapCaption({ tracks, metric, view }) {
  const steps = ({ lanes }) => {
    if (metric.traced && lanes.some(({ hasTrace }) => hasTrace))
      return `${BEFORE}, at every step (traced)`;
    const moment = metric.subject === "gradient" ? `${recordMoment(lanes)}, ` : "";
    return `${moment}at the steps with a full record (logged)`;
  };
  const isDivided = view.ratio !== undefined && tracks.length > 1;
  const what = `${metric.meaning}${isDivided ? ", over the other run's" : ""}`;
  return [html("b", {}, "Layers"), ` by step. Colour: ${what}, ${byRun(tracks, steps)}.`];
}
