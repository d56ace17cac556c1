// The heat map: a row of text and one canvas a run for each tensor or folded group.

import { lacksUnclipped } from "./captions.js";
import { cellAt, paintCells } from "./cells.js";
import { fill, html, whenChanged } from "./dom.js";
import { counted, stepRange } from "./format.js";
import { runLabel } from "./labels.js";
import { describeCell, reasonsFor } from "./metrics.js";
import { pathText } from "./paths.js";
import { followPointer } from "./pointer.js";
import { placeRows, toggle } from "./rows.js";

const MARGIN = 12;
// The story scrolls away with the rows until it covers no more than this share of the room.
const STORY_SHARE = 0.55;

function whyEmpty({ tracks, metric, view }) {
  if (tracks.some(({ series }) => series.size)) return `No name matches “${view.filter}”.`;
  const reasons = reasonsFor(view.metric, tracks);
  if (reasons.length) return `Every module was skipped (${reasons.join("; ")}).`;
  if (metric.option)
    return ["This was not logged. Pass ", html("code", {}, metric.option), " to GradLogger."];
  if (metric.ofModules) return `This log has no ${metric.subject} of any module.`;
  return "No gradient was logged. The Skipped list says why.";
}

/** `story` is the element that stays above the rows, and `pick(lane, step, layer)` opens a cell. */
export function createHeatmap(story, { change, pick }) {
  const list = html("div", { class: "rows", role: "tree", "aria-label": "Layers in model order" });
  const note = html("p", { class: "absent", role: "status" });
  const element = html(
    "section",
    { class: "heatmap", tabindex: -1, onscroll: paintVisible },
    story,
    list,
    note,
  );
  let scrolledAway = 0;
  let scene;
  let painted = new Set();
  let shownLayer;

  function label(row) {
    const activate = () =>
      change(row.group ? { toggled: toggle(scene.view.toggled, row.name) } : { layer: row.name });
    const count = row.group && counted(row.count, "tensor");
    return html(
      "div",
      {
        class: "label",
        role: "treeitem",
        tabindex: -1,
        title: row.name,
        // A screen reader would put spaces between the pieces of the name.
        "aria-label": count ? `${row.name} ${count}` : row.name,
        "aria-level": row.depth + 1,
        "aria-expanded": row.group && String(row.open),
        style: `--depth:${row.depth}`,
        // Dragging across a name selects it, and opens nothing.
        onclick: (event) => (event.detail === 0 || getSelection().isCollapsed) && activate(),
      },
      pathText(row.name, row.inherited, row.group),
      count && html("small", {}, count),
    );
  }

  const seriesIn = (row, side) => row.members.map((name) => scene.tracks[side].series.get(name));

  const isUnreached = (row, side) =>
    row.members.every((name) => scene.tracks[side].unreached.has(name));

  function cells(index, side) {
    const locate = (x, y) => {
      const row = scene.rows[index];
      const series = seriesIn(row, side);
      const found = cellAt(x, y, row.band, series, scene.scale);
      return { ...found, name: row.members[found.member], series: series[found.member] };
    };
    const canvas = html("canvas", { width: 0, height: 0 });
    const mark = isUnreached(scene.rows[index], side) && html("small", {}, "no gradient");
    return followPointer(html("div", { class: "cells" }, canvas, mark), {
      describe(x, y) {
        const { name, series, slot, cell } = locate(x, y);
        const steps = cell && stepRange(...series.timeline.steps(slot));
        const { metric } = scene;
        const { unreached, missing } = scene.tracks[side];
        const absence = unreached.has(name) ? "no gradient" : missing;
        const isLate = metric.traced && series && lacksUnclipped(series.lane);
        const label = isLate ? `${metric.label} after clipping` : metric.label;
        return {
          title: name,
          subtitle: [runLabel(scene.tracks[side].run.name), steps].filter(Boolean).join(", "),
          lines: describeCell(cell, { ...metric, label }, absence),
        };
      },
      pick(x, y) {
        const { name, series, step } = locate(x, y);
        const lane = series?.lane ?? scene.tracks[side].lead;
        pick(lane, step ?? lane.axis.stepAt(x), name);
      },
    });
  }

  const build = whenChanged((rows, runs) => {
    const focused = list.contains(document.activeElement) && document.activeElement;
    fill(
      list,
      rows.map((row, index) =>
        html(
          "div",
          { class: `tracks row${row.group ? " group" : ""}`, role: "none" },
          label(row),
          !row.open && runs.map((_, side) => cells(index, side)),
        ),
      ),
    );
    if (focused) focusRow(focused.title, Boolean(focused.ariaExpanded));
  });

  const labels = () => [...list.children].map((row) => row.firstChild);
  const room = () => element.clientHeight - story.offsetHeight;

  /** A name that has no row of its own leaves the focus on its group, or else on the first row. */
  function focusRow(name, isGroup = false) {
    const { rows } = scene;
    const index = rows.findLastIndex((row) => row.members.some((one) => one.startsWith(name)));
    // A module's output has the name of the group of its parts, which it follows.
    const named = labels().filter((one) => one.title === name);
    const own = named.at(isGroup ? 0 : -1);
    (own ?? labels()[Math.max(index, 0)] ?? element).focus({ preventScroll: true });
  }

  // A thousand canvases would be slow, so a row is painted when it scrolls into view.
  function paintVisible() {
    const [top, bottom] = [element.scrollTop - scrolledAway, element.scrollTop + room()];
    scene.rows.forEach((row, index) => {
      if (painted.has(index) || row.top + row.height < top - 200 || row.top > bottom + 200) return;
      painted.add(index);
      list.children[index].querySelectorAll("canvas").forEach((canvas, side) => {
        paintCells(canvas, scene.axis.width, row.band, seriesIn(row, side), scene.scale);
      });
    });
  }

  /** The left and right edges of the picked step's cell, or of the whole row. */
  function cursorEdges(series) {
    const { timeline, lane } = series ?? {};
    const slot = lane?.axis.holds(lane.step) ? timeline.slotOf(lane.step) : -1;
    if (slot < 0 || lane.step >= lane.end) return [0, scene.axis.width];
    const [left, right] = [timeline.left(slot), timeline.right(slot)];
    const isAfter = lane.step >= lane.brief.get(timeline.steps(slot)[1]);
    return isAfter ? [lane.step, lane.step + 1].map((step) => lane.axis.left(step)) : [left, right];
  }

  function markSelection() {
    const { rows, tracks, view } = scene;
    const index = rows.findIndex((row) => !row.open && row.members.includes(view.layer));
    labels().forEach((one, at) => {
      one.ariaSelected = at === index;
      one.tabIndex = at === Math.max(index, 0) ? 0 : -1;
    });
    for (const cursor of list.querySelectorAll(".cursor")) cursor.remove();
    if (index < 0) {
      shownLayer = undefined;
      return;
    }

    const row = rows[index];
    const height = row.band / row.members.length;
    list.children[index].querySelectorAll(".cells").forEach((holder, side) => {
      const [left, right] = cursorEdges(tracks[side].series.get(view.layer));
      const top = row.members.indexOf(view.layer) * height;
      const style = `left:${left}px;width:${right - left}px;top:${top}px;height:${height}px`;
      holder.append(html("div", { class: "cursor", style }));
    });
    const [top, bottom] = [element.scrollTop - scrolledAway, element.scrollTop + room()];
    if ((row.top < top || row.top + row.height > bottom) && view.layer !== shownLayer)
      element.scrollTop = row.top + (row.height - room() + scrolledAway) / 2;
    shownLayer = view.layer;
  }

  return {
    element,

    focusRow,

    /** Makes the next drawing scroll to the open layer, as it does for a newly opened one. */
    seekLayer() {
      shownLayer = undefined;
    },

    draw(next) {
      scene = next;
      const { rows, tracks } = scene;
      scrolledAway = Math.max(
        0,
        story.offsetHeight - Math.floor(element.clientHeight * STORY_SHARE),
      );
      story.style.top = `${-scrolledAway}px`;
      element.style.scrollPaddingTop = `${story.offsetHeight - scrolledAway}px`;
      build(
        rows.map(({ members, ...row }) => ({ ...row, count: members.length })),
        tracks.map(({ run, unreached }) => [run.name, ...unreached]),
      );
      placeRows(rows, room() - MARGIN);
      for (const [at, row] of rows.entries()) list.children[at].style.height = `${row.height}px`;
      note.hidden = rows.length > 0;
      fill(note, whyEmpty(scene));
      markSelection();
      painted = new Set();
      paintVisible();
    },
  };
}
