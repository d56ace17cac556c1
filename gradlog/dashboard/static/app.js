// Holds the view, and redraws when it or the log changes.

import { createCharts } from "./charts.js";
import { html } from "./dom.js";
import { ALL_STEPS } from "./fields.js";
import { keepingFocus } from "./focus.js";
import { learnLabels } from "./labels.js";
import { createNotices } from "./notices.js";
import { createPickers } from "./pickers.js";
import { createBanner, createPlaceholder } from "./placeholders.js";
import { readingOf, rejoined } from "./reading.js";
import { reveal } from "./rows.js";
import { chooseRuns, loadRun, opensTable, withAttempts } from "./runs.js";
import { loadScene } from "./scene.js";
import { createSidebar } from "./sidebar.js";
import { createSweep } from "./sweep.js";
import { createToolbar } from "./toolbar.js";
import { watchIndex } from "./watch.js";

/**
 * Fills the document's body. `sourceOf` gives the source for one way of reading the log.
 * Returns a function to call with true for the dark theme.
 */
export function mount(sourceOf, address) {
  let view = {};
  let source;
  let stopWatching;
  let index;
  let loading;
  // What is drawn: `scene` for the charts, `table` for all runs, or neither.
  let drawn = {};
  let updates = 0;

  const linkTo = (place) => address.url(viewOf(place));
  const pickers = createPickers({ change, showRun });
  const toolbar = createToolbar({ change, pickers: pickers.elements });
  const charts = createCharts({ change, filter: toolbar.filter, follow, linkTo });
  const sidebar = createSidebar({ change, open, showRun, follow, linkTo, rejoin });
  const sweep = createSweep({ change, open, address: linkTo, rejoin });
  const app = html("div", { class: "app" }, toolbar.element, charts.element, sidebar.element);
  const notices = createNotices(change);
  const placeholder = createPlaceholder(open);
  const banner = createBanner();

  /** The view of a place in this log, with nothing kept but how the log is read and listed. */
  function viewOf(place) {
    return { ...readingOf(view), sort: view.sort, runs: view.runs, ...place };
  }

  function setView(next) {
    const rereads = !source || JSON.stringify(readingOf(next)) !== JSON.stringify(readingOf(view));
    view = next;
    if (rereads) {
      stopWatching?.();
      [source, index] = [sourceOf(readingOf(view)), undefined];
      stopWatching = watchIndex(source, { onIndex, onError: banner.report });
    }
    return update();
  }

  function go(next) {
    address.write(next);
    return setView(next);
  }

  function change(patch) {
    // Picking a layer opens the layer view again.
    return go({ ...view, ...("layer" in patch && { closed: undefined }), ...patch });
  }

  async function open(place) {
    await go(viewOf(place));
    if (place.layer !== undefined) await showLayer();
  }

  function rejoin() {
    // A second click, while the log is read anew, would undo the first.
    if (index?.chains) change(rejoined(view, index.chains));
  }

  /** Choosing the run on the right swaps the two. */
  function showRun(run) {
    const shown = drawn.scene.view;
    change({ run, versus: run === view.versus ? shown.run : view.versus, ...ALL_STEPS });
  }

  /** Opens a finding's layer and step, undoing whatever would hide them. */
  async function follow({ run, ...place }) {
    const runs = run === drawn.scene.view.versus ? {} : { run };
    const closed = { layer: undefined, panel: undefined };
    await change({ ...runs, ...closed, ...place, filter: undefined, ...ALL_STEPS });
    await showLayer();
  }

  async function showLayer() {
    if (!drawn.scene) return;
    charts.seekLayer();
    await change({ toggled: reveal(drawn.scene.names, view, drawn.scene.view.layer) });
    charts.element.scrollIntoView({ block: "nearest" });
  }

  async function onIndex(latest, reading) {
    const changed = JSON.stringify(latest) !== JSON.stringify(index);
    [index, loading] = [latest, reading];
    if (changed || banner.isReporting() || !index.runs.length) await update();
    banner.showProgress(index.runs.length > 0 && loading);
  }

  async function load(log, wanted) {
    if (!log.runs.length) return {};
    if (opensTable(wanted, log.runs)) {
      // Revisions only grow, so with the count of runs the highest stands for them all.
      const revision = Math.max(...log.runs.map((run) => run.revision));
      return { table: await source.get("sweep", { revision, count: log.runs.length }) };
    }
    const runs = await Promise.all(chooseRuns(wanted, log.runs).map((run) => loadRun(source, run)));
    const chosen = { ...wanted, run: runs[0].name, versus: runs[1]?.name };
    return { scene: await loadScene(source, runs, chosen), runs };
  }

  async function update() {
    const ticket = ++updates;
    app.ariaBusy = true;
    if (!index) return;
    try {
      const log = index;
      const loaded = await load(log, view);
      if (ticket !== updates) return;
      drawn = { ...loaded, log };
      // The first choice stays, even if more runs come or another has worse findings.
      const asked = address.url(view);
      if (drawn.table) view.table = "runs";
      view.run ??= drawn.scene?.view.run;
      view.versus ??= drawn.scene?.view.versus;
      if (address.url(view) !== asked) address.amend(view);
      banner.report(null);
      draw();
      app.ariaBusy = !drawn.scene;
    } catch (error) {
      if (ticket === updates) banner.report(error);
    }
  }

  function draw() {
    const { log, scene, table, runs = [] } = drawn;
    keepingFocus(() => {
      const tableOpens = table && app.contains(document.activeElement);
      app.hidden = !scene;
      if (!table) sweep.element.remove();
      else if (!sweep.element.isConnected) app.after(sweep.element);
      placeholder.element.hidden = Boolean(scene || table);
      if (!log) return;
      learnLabels(withAttempts(log.runs), runs);
      notices.draw(table || loading?.first ? {} : view, log.runs, table ? log.runs : runs);
      if (scene) drawScene(scene, log);
      else if (table) sweep.draw(table, view, log, source.live);
      else placeholder.draw(log, loading, readingOf(view).histograms);
      if (tableOpens) sweep.focus();
    });
  }

  function drawScene(scene, log) {
    if (!app.offsetWidth) return; // another tab of TensorBoard is in front
    app.style.setProperty("--runs", scene.tracks.length);
    app.style.setProperty("--longest", scene.longestName);
    pickers.draw(log.runs, scene.view);
    toolbar.draw(scene);
    sidebar.draw(scene, log, source.live);
    charts.draw(scene);
  }

  document.body.append(notices.element, app, placeholder.element, banner.element);
  addEventListener("resize", draw);
  addEventListener("keydown", (event) => {
    if (drawn.scene && !event.target.matches("textarea")) charts.handleKey(event, view);
  });
  address.onChange(() => {
    setView(address.read());
    // The toolbar leaves the filter alone while it has the focus.
    toolbar.filter.value = view.filter ?? "";
  });
  setView(address.read());

  return (dark) => {
    document.documentElement.classList.toggle("dark", dark);
    draw();
  };
}
