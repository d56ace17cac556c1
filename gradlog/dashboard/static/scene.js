// Gathers everything that one view draws.

import { METRICS } from "./metrics.js";
import { buildRows, filterNames, mergeNames } from "./rows.js";
import { colourScale, SHARE_SCALE } from "./scales.js";

/** The view with its gaps filled, and without runs that the log lacks. */
function complete(view, runs) {
  const run =
    runs.find(({ name }) => name === view.run) ??
    runs.reduce((worst, other) => (other.rank > worst.rank ? other : worst));
  // A log of just two runs starts with both. An empty `versus` asks for one.
  const others = runs.filter((other) => other !== run);
  const both = view.versus === undefined && others.length === 1;
  const versus = others.find((other) => both || other.name === view.versus);
  const metric = Object.hasOwn(METRICS, view.metric) ? view.metric : (run.metrics[0] ?? "rms");
  return {
    shown: versus ? [run, versus] : [run],
    view: { ...view, run: run.name, versus: versus?.name, metric },
  };
}

async function loadTrack(source, run, { metric, layer: name, from, to }) {
  const identity = { run: run.name, revision: run.revision };
  const [notes, flow] = await Promise.all([
    source.get("notes", identity),
    source.get("flow", { ...identity, metric, from, to }),
  ]);
  const columns = flow.firsts.length;
  const row = (values, at) => values.subarray(at * columns, (at + 1) * columns);
  const series = new Map(
    flow.names.map((one, at) => [one, { high: row(flow.high, at), low: row(flow.low, at) }]),
  );
  const layer = series.has(name)
    ? await source.get("layer", { ...identity, kind: flow.kind, name, from, to })
    : null;
  return { run, notes, flow, series, layer };
}

export async function loadScene(source, { runs, problems }, wanted) {
  const { shown, view } = complete(wanted, runs);
  const tracks = await Promise.all(shown.map((run) => loadTrack(source, run, view)));
  const allNames = mergeNames(tracks.map(({ flow }) => flow.names));
  const longestName = allNames.reduce((longest, name) => Math.max(longest, name.length), 0);
  const names = filterNames(allNames, view.filter);
  const metric = METRICS[view.metric];
  const values = tracks.flatMap(({ series }) => names.map((name) => series.get(name)?.high ?? []));
  const scale = metric.share ? SHARE_SCALE : colourScale(values);
  return {
    runs,
    problems,
    view,
    tracks,
    names,
    longestName,
    metric,
    scale,
    rows: buildRows(names, view),
  };
}
