// The heat map: a row of text and one canvas a run for each tensor or folded group.

import { membersAt, paintCells } from "./cells.js";
import { fill, html, pathText, whenChanged } from "./dom.js";
import { counted, runLabel, stepRange } from "./format.js";
import { describeCell } from "./metrics.js";
import { drawNorm } from "./norm.js";
import { followPointer } from "./pointer.js";
import { placeRows, toggle } from "./rows.js";

const MARGIN = 12;

export function createHeatmap({ change, openCell }) {
  const norm = html(
    "div",
    { class: "norm" },
    html("div", { class: "tracks" }),
    html("div", { class: "tracks" }),
  );
  const list = html("div", { class: "rows", role: "tree", "aria-label": "Layers in model order" });
  const note = html("p", { class: "absent", role: "status" });
  const element = html(
    "section",
    { class: "heatmap", tabindex: -1, onscroll: paintVisible },
    norm,
    list,
    note,
  );
  let scene;
  let painted = new Set();
  let shownLayer;

  function label(row) {
    const activate = () =>
      change(row.group ? { toggled: toggle(scene.view.toggled, row.name) } : { layer: row.name });
    return html(
      "div",
      {
        class: "label",
        role: "treeitem",
        tabindex: -1,
        title: row.name,
        "aria-level": row.depth + 1,
        "aria-expanded": row.group && String(row.open),
        style: `padding-left:${row.depth * 12}px`,
        // Dragging across a name selects it, and opens nothing.
        onclick: (event) => (event.detail === 0 || getSelection().isCollapsed) && activate(),
      },
      pathText(row.name.slice(0, row.inherited), row.name.slice(row.inherited)),
      row.group && html("small", {}, counted(row.count, "tensor")),
    );
  }

  function cells(index, side) {
    const track = () => scene.tracks[side];
    const cellOf = (name, slot) =>
      track().series.has(name)
        ? track().timeline.extremes(track().series.get(name), slot)
        : undefined;
    // Of the tensors that share a line of pixels, the one whose colour it has.
    const memberAt = (slot, y) => {
      const { members, band } = scene.rows[index];
      const high = (name) => (cellOf(name, slot)?.high >= 0 ? cellOf(name, slot).high : -1);
      return members
        .slice(...membersAt(y, band, members.length))
        .reduce((best, name) => (high(name) > high(best) ? name : best));
    };
    const holder = html("div", { class: "cells" }, html("canvas", { width: 0, height: 0 }));
    followPointer(holder, {
      timeline: () => track().timeline,
      describe: (slot, y) => ({
        title: memberAt(slot, y),
        subtitle: `${runLabel(track().run.name)}, ${stepRange(...track().timeline.steps(slot))}`,
        lines: describeCell(cellOf(memberAt(slot, y), slot), scene.metric),
      }),
      pick: (slot, y) => openCell(memberAt(slot, y), side, track().timeline.steps(slot)),
      change,
    });
    return holder;
  }

  const build = whenChanged((rows, runs) => {
    const focused = list.contains(document.activeElement) && document.activeElement.title;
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
    labels()
      .find((one) => one.title === focused)
      ?.focus({ preventScroll: true });
  });

  const labels = () => [...list.children].map((row) => row.firstChild);
  const room = () => element.clientHeight - norm.offsetHeight;

  // A thousand canvases would be slow, so a row is painted when it scrolls into view.
  function paintVisible() {
    const [top, bottom] = [element.scrollTop, element.scrollTop + room()];
    scene.rows.forEach((row, index) => {
      if (painted.has(index) || row.top + row.height < top - 200 || row.top > bottom + 200) return;
      painted.add(index);
      list.children[index].querySelectorAll("canvas").forEach((canvas, side) => {
        const { series, timeline } = scene.tracks[side];
        paintCells(
          canvas,
          row.band,
          row.members.map((name) => series.get(name)),
          timeline,
          scene.scale,
        );
      });
    });
  }

  function markSelection() {
    const { rows, tracks, view } = scene;
    const index = rows.findIndex((row) => !row.open && row.members.includes(view.layer));
    labels().forEach((one, at) => {
      one.ariaSelected = at === index;
      one.tabIndex = at === Math.max(index, 0) ? 0 : -1;
    });
    list.querySelectorAll(".cursor").forEach((cursor) => cursor.remove());
    if (index < 0) return void (shownLayer = undefined);

    const row = rows[index];
    const height = row.band / row.members.length;
    list.children[index].querySelectorAll(".cells").forEach((holder, side) => {
      const { timeline } = tracks[side];
      const slot = timeline.slotOf(view.step);
      const [left, right] =
        slot < 0 ? [0, timeline.width] : [timeline.left(slot), timeline.left(slot + 1)];
      const top = row.members.indexOf(view.layer) * height;
      const style = `left:${left}px;width:${right - left}px;top:${top}px;height:${height}px`;
      holder.append(html("div", { class: "cursor", style }));
    });
    const hidden = row.top < element.scrollTop || row.top + row.height > element.scrollTop + room();
    if (hidden && view.layer !== shownLayer)
      element.scrollTop = row.top + (row.height - room()) / 2;
    shownLayer = view.layer;
  }

  return {
    element,

    /** The width of each run's chart, once the grid has its columns. */
    trackWidth() {
      return Math.max(
        1,
        Math.floor(parseFloat(getComputedStyle(norm.firstChild).gridTemplateColumns.split(" ")[1])),
      );
    },

    /** Makes the next drawing scroll to the open layer, as it does for a newly opened one. */
    seekLayer() {
      shownLayer = undefined;
    },

    draw(next) {
      scene = next;
      const { rows, tracks, metric, view } = scene;
      drawNorm(norm, scene, change);
      build(
        rows.map(({ members, ...row }) => ({ ...row, count: members.length })),
        tracks.map(({ run }) => run.name),
      );
      placeRows(rows, room() - MARGIN);
      rows.forEach((row, index) => (list.children[index].style.height = `${row.height}px`));
      note.hidden = rows.length > 0;
      if (tracks.some(({ series }) => series.size)) fill(note, `No name matches “${view.filter}”.`);
      else if (metric.option)
        fill(
          note,
          "This was not logged. Pass ",
          html("code", {}, metric.option),
          " to GradLogger.",
        );
      else if (tracks.every(({ run }) => !run.steps)) fill(note, "No step has a full record yet.");
      else fill(note, "No gradient was logged. The Skipped list says why.");
      markSelection();
      painted = new Set();
      paintVisible();
    },
  };
}
