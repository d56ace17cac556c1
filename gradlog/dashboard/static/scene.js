// Gathers everything that one view draws.

import { stepsShown } from "./lanes.js";
import { asRatio, METRICS } from "./metrics.js";
import { ratioOf } from "./ratio.js";
import { buildRows, filterNames, mergeNames } from "./rows.js";
import { queryOf } from "./runs.js";
import { colourScale, ratioScale, SHARE_SCALE } from "./scales.js";
import { loadStep, loadTrack } from "./track.js";

/** The lane whose updates the view's step counts: that of its model, or else of its layer. */
function countedLane(tracks, view) {
  const named = tracks.flatMap(({ lanes }) => lanes).find(({ model }) => model === view.model);
  return named ?? tracks.find(({ layer }) => layer)?.layer.lane ?? tracks[0].lead;
}

function divideRuns(tracks) {
  const divided = tracks.map(({ series }, side) =>
    [...series].map(([name, own]) => [name, ratioOf(own, tracks[1 - side].series.get(name))]),
  );
  tracks.forEach((track, side) => (track.series = new Map(divided[side])));
}

function scaleOf(metric, tracks, names) {
  if (metric.share) return SHARE_SCALE;
  const values = tracks.flatMap(({ series }) => names.map((name) => series.get(name)?.high ?? []));
  return metric.isRatio ? ratioScale(values) : colourScale(values);
}

export async function loadScene(source, runs, wanted) {
  const usual = runs[0].metrics[0] ?? "rms";
  const view = { ...wanted, metric: Object.hasOwn(METRICS, wanted.metric) ? wanted.metric : usual };
  const steps = stepsShown(runs, view);
  const asker = (run) => (route, query) => source.get(route, { ...queryOf(run), ...query });
  const tracks = await Promise.all(runs.map((run) => loadTrack(asker(run), run, view, steps)));
  const counted = countedLane(tracks, view);
  await Promise.all(tracks.map((track) => loadStep(asker(track.run), track, view, counted)));

  const isDivided = view.ratio !== undefined && tracks.length === 2;
  if (isDivided) divideRuns(tracks);
  const metric = isDivided ? asRatio(METRICS[view.metric]) : METRICS[view.metric];
  const allNames = mergeNames(tracks.map(({ series }) => [...series.keys()]));
  const names = filterNames(allNames, view.filter);
  return {
    view,
    steps,
    tracks,
    counted,
    scalars: [...new Set(tracks.flatMap(({ scalars }) => [...scalars.keys()]))],
    names,
    longestName: allNames.reduce((longest, name) => Math.max(longest, name.length), 0),
    metric,
    scale: scaleOf(metric, tracks, names),
    rows: buildRows(names, view),
  };
}
