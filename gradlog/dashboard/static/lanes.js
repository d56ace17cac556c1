// A lane is one model of one run. All lanes share one step axis, but a model that took far fewer
// steps than the others of its run, as a GAN's generator does, is stretched to their length.

import { StepAxis } from "./timeline.js";

// Models whose numbers of steps are at least this close are taken to count the same steps.
const ALIKE = 0.9;
const NO_LINE = { firsts: [], lasts: [] };

/** `own` turns a place on the shared axis into one among the lane's steps, and `shared` back. */
export function lanesOf(run, models) {
  const length = ({ last }) => Math.max(last + 1 - run.first, 1);
  const longest = Math.max(...models.map(length));
  return models.map((model) => {
    const share = length(model) / longest;
    const stretched = share < ALIKE;
    const factor = stretched ? share : 1;
    return {
      model: model.name,
      last: model.last,
      hasBatches: model.has_batches,
      isLongest: share === 1,
      stretched,
      own: (step) => run.first + (step - run.first) * factor,
      shared: (step) => run.first + (step - run.first) / factor,
    };
  });
}

/** The first and last steps of the runs, and those that the view shows. */
export function stepsShown(runs, { from, to }) {
  const first = Math.min(...runs.map((run) => run.first));
  const last = Math.max(...runs.map((run) => run.last));
  const ends = [from ?? first, to ?? last];
  const zoomed = from !== undefined || to !== undefined;
  return { first, last, from: Math.min(...ends), to: Math.max(...ends), zoomed };
}

/** The fields of a query for the steps shown. */
export function windowOf(lane, { from, to, zoomed }) {
  return zoomed ? { from: Math.floor(lane.own(from)), to: Math.ceil(lane.own(to + 1)) - 1 } : {};
}

/** The lane's step at the place where the model of `counted` has `step`. */
export function stepOf(lane, counted, step) {
  if (step === undefined || lane.model === counted.model) return step;
  return Math.floor(lane.own(counted.shared(step + 0.5)));
}

/** The part of a view that picks a step. It names the model only if there are several. */
export function pickOf({ tracks }, lane, step) {
  return { step, model: tracks.some(({ lanes }) => lanes.length > 1) ? lane.model : undefined };
}

/** Of a line's steps in view: the least gap between two, and where the last one's turn ends. */
function rhythm({ firsts, lasts }, lane, { from, to }) {
  const columns = new StepAxis(lane.own(from), lane.own(to + 1), 1).columns({ firsts, lasts });
  const gaps = columns.slice(1).map((at) => firsts[at] - lasts[at - 1]);
  const last = Math.min(lasts[columns.at(-1)] ?? lane.last, lane.own(to + 1) - 1);
  return { pace: Math.min(...gaps), end: last + (gaps.at(-1) ?? 1) };
}

/** Gives each lane its `axis` and the `end` of its drawing, and returns the shared axis. */
export function layOut(tracks, steps, width) {
  const lanes = tracks.flatMap((track) => track.lanes);
  const scalars = tracks.flatMap((track) => [...track.scalars.values()]);
  const rhythms = lanes.map((lane) => rhythm(lane.story.norm[0] ?? NO_LINE, lane, steps));
  const ends = rhythms.filter((_, at) => !lanes[at].stretched).map((one) => one.end);
  const end = Math.max(steps.to + 1, ...ends);
  lanes.forEach((lane, at) => {
    const own = scalars
      .filter((line) => line.lane === lane)
      .map((line) => rhythm(line, lane, steps));
    const pace = Math.min(...[rhythms[at], ...own].map((one) => one.pace));
    lane.axis = new StepAxis(
      lane.own(steps.from),
      lane.own(end),
      width,
      pace < Infinity ? pace : 1,
    );
    lane.end = Math.max(rhythms[at].end, lane.last + 1);
    lane.firstNonfinite = lane.story.norm[0]?.nonfinite.find((step) => lane.axis.holds(step));
  });
  return new StepAxis(steps.from, end, width);
}
