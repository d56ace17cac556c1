// Gathers everything that one view draws.

import { stepsShown, windowOf } from "./lanes.js";
import { asRatio, METRICS } from "./metrics.js";
import { ratioOf } from "./ratio.js";
import { buildRows, filterNames, mergeNames } from "./rows.js";
import { queryOf, versusQuery } from "./runs.js";
import { colourScale, ratioScale, runRatioScale, SHARE_SCALE } from "./scales.js";
import { loadLayer, loadStep, loadTrack } from "./track.js";

/** The lane whose updates the view's step counts: that of its model, or else of its layer. */
function countedLane(tracks, view) {
  const named = tracks.flatMap(({ lanes }) => lanes).find(({ model }) => model === view.model);
  const picked = tracks.map(({ series }) => series.get(view.layer)).find(Boolean);
  return named ?? picked?.lane ?? tracks[0].lead;
}

/** Some colourings have rows for modules and others for tensors, so a pick passes between the two. */
function rowFor(picked, names) {
  if (picked === undefined || names.includes(picked)) return picked;
  const holders = names.filter((name) => picked.startsWith(`${name}.`));
  const [innermost] = holders.sort((a, b) => b.length - a.length);
  return innermost ?? names.find((name) => name.startsWith(`${picked}.`)) ?? picked;
}

function divideRuns(tracks) {
  const divided = tracks.map(({ series }, side) =>
    [...series].map(([name, own]) => [name, ratioOf(own, tracks[1 - side].series.get(name))]),
  );
  for (const [side, track] of tracks.entries()) track.series = new Map(divided[side]);
}

/** Adds the ratio strip to each lane's story, and gives the first difference. A page may lack both. */
async function loadComparison(source, tracks, steps) {
  const ask = (side, route, query) => {
    const runs = { ...queryOf(tracks[side].run), ...versusQuery(tracks[1 - side].run) };
    return source.get(route, { ...runs, ...query });
  };
  const loadRatios = async (side, lane) => {
    const { model, step } = lane;
    const ratios = (query) => ask(side, "ratios", { model, ...query });
    lane.story = { ...lane.story, ...(await ratios(windowOf(lane, steps))) };
    if (step !== undefined) lane.exact = { ...lane.exact, ...(await ratios({ step })) };
  };
  const lanes = tracks.flatMap(({ lanes }, side) => lanes.map((lane) => loadRatios(side, lane)));
  const [difference] = await Promise.all([ask(0, "difference"), ...lanes]);
  return difference;
}

function scaleOf(metric, tracks, names, isDivided) {
  if (metric.share) return SHARE_SCALE;
  const values = tracks.flatMap(({ series }) => names.map((name) => series.get(name)?.high ?? []));
  if (isDivided) return runRatioScale(values);
  return metric.isRatio ? ratioScale(values) : colourScale(values);
}

export async function loadScene(source, runs, wanted) {
  const usual = runs[0].metrics[0] ?? "rms";
  const view = { ...wanted, metric: Object.hasOwn(METRICS, wanted.metric) ? wanted.metric : usual };
  const steps = stepsShown(runs, view);
  const asker = (run) => (route, query) => source.get(route, { ...queryOf(run), ...query });
  const tracks = await Promise.all(runs.map((run) => loadTrack(asker(run), run, view, steps)));
  const allNames = mergeNames(tracks.map(({ series }) => [...series.keys()]));
  view.layer = rowFor(view.layer, allNames);
  await Promise.all(tracks.map((track) => loadLayer(asker(track.run), track, view, steps)));
  const counted = countedLane(tracks, view);
  await Promise.all(tracks.map((track) => loadStep(asker(track.run), track, view, counted)));
  const difference = tracks.length === 2 ? await loadComparison(source, tracks, steps) : null;

  const isDivided = view.ratio !== undefined && tracks.length === 2;
  if (isDivided) divideRuns(tracks);
  const metric = isDivided ? asRatio(METRICS[view.metric]) : METRICS[view.metric];
  const names = filterNames(allNames, view.filter);
  return {
    view,
    steps,
    tracks,
    counted,
    difference,
    scalars: [...new Set(tracks.flatMap(({ scalars }) => [...scalars.keys()]))],
    names,
    longestName: allNames.reduce((longest, name) => Math.max(longest, name.length), 0),
    metric,
    scale: scaleOf(metric, tracks, names, isDivided),
    rows: buildRows(names, view),
  };
}
