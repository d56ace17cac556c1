// Loads what one run shows in a view.

import { showsLayer } from "./fields.js";
import { lanesOf, stepOf, windowOf } from "./lanes.js";
import { sampledLayer } from "./sample.js";
import { loadSetups } from "./setup.js";
import { seriesOf } from "./timeline.js";

/** With no choice made and no loss in the trace, the user's own loss is shown. */
function scalarsShown({ scalars }, tags, lanes) {
  if (scalars) return scalars.filter((tag) => tags.includes(tag));
  if (lanes.some(({ story }) => story.loss.length)) return [];
  return tags.filter((tag) => /loss/i.test(tag)).slice(0, 1);
}

/** `ask(route, query)` asks about this run. */
export async function loadTrack(ask, run, view, steps) {
  const [notes, outline] = await Promise.all([ask("notes"), ask("outline")]);
  const lanes = lanesOf(run, outline.models).map((lane, at) => {
    const { has_trace: hasTrace, moments, brief } = outline.models[at];
    const ends = Array.from(brief.steps, (step, place) => [step, brief.ends[place]]);
    return { ...lane, hasTrace, moments, brief: new Map(ends) };
  });
  const lead = lanes.find((lane) => lane.isLongest);
  await Promise.all(
    lanes.map(async (lane) => {
      const query = { model: lane.model, ...windowOf(lane, steps) };
      [lane.story, lane.flow] = await Promise.all([
        ask("story", query),
        ask("flow", { ...query, metric: view.metric }),
      ]);
    }),
  );
  const series = new Map(
    lanes.flatMap((lane) =>
      lane.flow.names.map((name, at) => [name, { ...seriesOf(lane.flow, at), lane }]),
    ),
  );

  const loadScalar = async (tag) => {
    const model = outline.scalar_models[outline.scalars.indexOf(tag)];
    const lane = lanes.find((one) => one.model === model);
    return [tag, { ...(await ask("scalar", { tag, ...windowOf(lane, steps) })), lane }];
  };
  const scalars = await Promise.all(scalarsShown(view, outline.scalars, lanes).map(loadScalar));
  return {
    run,
    notes,
    tags: outline.scalars,
    missing: outline.missing,
    unreached: new Set(lanes.flatMap(({ flow }) => flow.unreached)),
    formats: outline.formats,
    reasons: outline.reasons,
    lanes,
    lead,
    series,
    scalars: new Map(scalars),
  };
}

/** Adds the `layer`, if the layer view is open and the run has its tensor. */
export async function loadLayer(ask, track, view, steps) {
  const lane = track.series.get(view.layer)?.lane;
  if (!lane || !showsLayer(view)) return;
  const query = { kind: lane.flow.kind, name: view.layer, ...windowOf(lane, steps) };
  const layer = lane.flow.sampled ? sampledLayer(lane.flow, view) : await ask("layer", query);
  track.layer = { ...layer, lane };
}

/** Adds the setup and the figures of the picked step, which counts the updates of the lane `counted`. */
export async function loadStep(ask, track, view, counted) {
  const { lanes, layer, scalars } = track;
  for (const lane of lanes) lane.step = stepOf(lane, counted, view.step);
  track.setups = await loadSetups(ask, track);
  if (view.step === undefined) return;
  const loadExact = async (target, route, query) => {
    target.exact = await ask(route, { ...query, step: (target.lane ?? target).step });
  };
  const loadBatch = async (lane) => {
    lane.batches = await ask("batches", { model: lane.model, step: lane.step });
  };
  const loadFigures = async ({ lane: { flow, model, step } }) => {
    layer.exact = flow.sampled
      ? sampledLayer(await ask("flow", { model, metric: view.metric, step }), view)
      : await ask("layer", { kind: flow.kind, name: view.layer, step });
  };
  await Promise.all([
    ...lanes.map((lane) => loadExact(lane, "story", { model: lane.model })),
    ...lanes.filter(({ hasBatches }) => hasBatches).map(loadBatch),
    ...[...scalars].map(([tag, line]) => loadExact(line, "scalar", { tag })),
    layer && loadFigures(layer),
  ]);
}
