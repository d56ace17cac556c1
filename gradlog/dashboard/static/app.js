// Holds the view, and redraws when it or the log changes.

import { fill, html, whenChanged } from "./dom.js";
import { peakAmong } from "./figures.js";
import { createHeatmap } from "./heatmap.js";
import { handleKey } from "./keyboard.js";
import { createLayerView } from "./layer.js";
import { emptyState, progress } from "./placeholders.js";
import { reveal } from "./rows.js";
import { loadScene } from "./scene.js";
import { createSidebar } from "./sidebar.js";
import { Timeline } from "./timeline.js";
import { createToolbar } from "./toolbar.js";

const POLL_MS = 2000;
const POLL_LOADING_MS = 100;

/** Fills the document's body. Returns a function to call with true for the dark theme. */
export function mount(source, address) {
  let view = address.read();
  let index;
  let loading;
  let firstRead = true;
  let scene;
  let updates = 0;

  const toolbar = createToolbar({ change, showRun });
  const heatmap = createHeatmap({ change, openCell });
  const layerView = createLayerView(change);
  const sidebar = createSidebar({ showRun, follow, address: address.url });
  const main = html("main", {}, heatmap.element, layerView.element);
  const app = html("div", { class: "app", hidden: "" }, toolbar.element, main, sidebar.element);
  const placeholder = html("div", { class: "placeholder" });
  const banner = html("p", { class: "banner", role: "alert", hidden: "" });
  const laterProgress = html("progress", {
    class: "later",
    "aria-label": "Reading new events",
    hidden: "",
  });
  const showEmpty = whenChanged((reading, log) =>
    fill(placeholder, reading ? progress(reading) : emptyState(log)),
  );

  function change(patch) {
    view = { ...view, ...patch };
    address.write(view);
    return update();
  }

  /** Choosing the run on the right swaps the two. */
  function showRun(run) {
    const versus = run === view.versus ? scene.view.run : view.versus;
    change({ run, versus, from: undefined, to: undefined });
  }

  /** Opens a cell's layer, at the most extreme of the steps that the cell covers. */
  async function openCell(layer, side, [first, last]) {
    await change({ layer, step: first });
    const figures = scene?.tracks[side]?.layer?.figures;
    const peak = figures && first < last ? peakAmong(figures, first, last) : null;
    if (peak !== null && view.layer === layer) await change({ step: figures.step[peak] });
  }

  /** Opens a finding's layer and step, undoing whatever would hide them. */
  async function follow({ run, ...place }) {
    const runs = run === scene.view.versus ? {} : { run };
    await change({ ...runs, ...place, filter: undefined, from: undefined, to: undefined });
    heatmap.seekLayer();
    await change({ toggled: reveal(scene.names, view, view.layer) });
  }

  async function update() {
    if (!index) return;
    const ticket = ++updates;
    app.ariaBusy = true;
    try {
      const loaded = index.runs.length ? await loadScene(source, index, view) : undefined;
      if (ticket !== updates) return;
      scene = loaded;
      // Once chosen, the run stays, even if another later has worse findings.
      view.run ??= scene?.view.run;
      report(null);
      draw();
      app.ariaBusy = !scene;
    } catch (error) {
      report(error);
    }
  }

  function draw() {
    app.hidden = !scene;
    placeholder.hidden = Boolean(scene);
    if (!scene) return index && showEmpty(loading, index);
    if (!app.offsetWidth) return; // another tab of TensorBoard is in front
    app.style.setProperty("--runs", scene.tracks.length);
    app.style.setProperty("--longest", scene.longestName);
    layerView.element.hidden = scene.view.layer === undefined;
    const width = heatmap.trackWidth();
    for (const track of scene.tracks) track.timeline = new Timeline(track.flow, scene.view, width);
    toolbar.draw(scene);
    sidebar.draw(scene);
    heatmap.draw(scene);
    if (!layerView.element.hidden) layerView.draw(scene);
  }

  function report(error) {
    banner.hidden = !error;
    const cause =
      error instanceof TypeError
        ? `No answer from TensorBoard (${error.message}).`
        : error?.message;
    if (error) fill(banner, `${cause} Trying again.`);
  }

  async function poll() {
    try {
      if (!index || (!document.hidden && innerWidth)) {
        const { loading: reading, ...latest } = await source.get("index");
        const changed = JSON.stringify(latest) !== JSON.stringify(index);
        // After the first read, a slow search that finds nothing new is not worth showing.
        firstRead &&= Boolean(reading);
        [index, loading] = [latest, firstRead || reading?.done < reading?.total ? reading : null];
        if (changed || !banner.hidden || !scene) await update();
        Object.assign(laterProgress, {
          hidden: !(scene && loading?.total),
          max: loading?.total || 1,
          value: loading?.done ?? 0,
        });
      }
    } catch (error) {
      report(error);
    }
    if (source.live) setTimeout(poll, loading ? POLL_LOADING_MS : POLL_MS);
  }

  document.body.append(app, placeholder, laterProgress, banner);
  addEventListener("resize", draw);
  addEventListener("keydown", (event) => scene && handleKey(event, scene, change, toolbar.filter));
  address.onChange(() => {
    view = address.read();
    update();
  });
  poll();

  return (dark) => {
    document.documentElement.classList.toggle("dark", dark);
    draw();
  };
}
