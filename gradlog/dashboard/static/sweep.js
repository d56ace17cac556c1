// The table of all runs: its order, its filter, the two runs picked, and the keys.

import { fill, html, whenChanged } from "./dom.js";
import { counted, whole } from "./format.js";
import { runLabel } from "./labels.js";
import { joinChoice } from "./reading.js";
import { filterNames } from "./rows.js";
import { createRow, FIGURES } from "./sweep-row.js";

const LEGEND =
  "Norms are from before clipping, if the run has a trace of every update. Each line has its own " +
  "steps and log scale, and a red bar marks NaN or inf.";

/** Each figure sorts from its highest, which is NaN, and an unknown one is last either way. */
function byFigure(key, sign) {
  const size = (row) => (Number.isNaN(Number(row[key])) ? Infinity : Number(row[key]));
  return (a, b) => (a[key] === null) - (b[key] === null) || sign * (size(b) - size(a)) || 0;
}

/** `sort` is a column's key, after a "-" for the reverse order. The rows come worst first. */
function sorted(rows, sort) {
  const [sign, key] = sort.startsWith("-") ? [-1, sort.slice(1)] : [1, sort];
  if (key === "run") return rows.toSorted((a, b) => sign * (a.place_by_name - b.place_by_name));
  if (Object.hasOwn(FIGURES, key)) return rows.toSorted(byFigure(key, sign));
  return sign < 0 ? rows.toReversed() : rows;
}

function tally(rows, shown) {
  const all = counted(rows.length, "run");
  const worst = Object.entries({ error: "an error", warning: "a warning" })
    .map(([severity, words]) => [shown.filter((row) => row.severity === severity).length, words])
    .filter(([count]) => count)
    .map(([count, words]) => `${whole(count)} with ${words}`);
  return [shown.length < rows.length ? `${whole(shown.length)} of ${all}` : all, ...worst];
}

/** `change` alters the view, `open` replaces it, and `address` gives the URL of one. */
export function createSweep({ change, open, address, rejoin }) {
  const rowsByRun = new Map();
  let shown = [];
  let picked = [];
  let current;
  let sort;

  const heading = (key, label, about, attributes) => {
    const onclick = () => change({ sort: sort === key ? `-${key}` : key });
    return html(
      "th",
      { scope: "col", "data-key": key, ...attributes },
      html("button", { onclick }, label),
      html("small", {}, about),
    );
  };
  const headings = [
    html("td", { class: "pick" }),
    heading("run", "Run", "click to open"),
    heading("finding", "Worst finding", "errors, warnings, then highest loss"),
    html(
      "th",
      { scope: "col", class: "spark" },
      "Gradient norm by step",
      html("small", {}, "click a spike to open it"),
    ),
    ...Object.entries(FIGURES).map(([key, { label, about }]) =>
      heading(key, label, about, { class: "figure" }),
    ),
  ];
  const body = html("tbody", { onkeydown, onfocusin });
  const [title, counts] = [html("h1"), html("p", { class: "dim" })];
  const filter = html("input", {
    type: "search",
    "aria-label": "Filter runs",
    placeholder: "Filter runs",
    spellcheck: "false",
    oninput: () => change({ runs: filter.value || undefined }),
  });
  const compare = html("button", { onclick: () => open({ run: picked[0], versus: picked[1] }) });
  const nothing = html("p", { class: "absent" }, "No run has such a name.");
  const problems = html("section", { class: "problems" });
  const offer = html("section", { class: "offer" });
  const drawOffer = whenChanged((chains, join) =>
    fill(offer, chains && (chains.length > 0 || Boolean(join)) && joinChoice(chains, join, rejoin)),
  );
  const drawProblems = whenChanged((texts, globs = [], chosen = []) => {
    const onclick = () => change({ histograms: [...new Set([...chosen, ...globs])] });
    fill(
      problems,
      texts.map((text) => html("p", {}, `Not read: ${text}`)),
      globs.length > 0 && html("button", { onclick }, "Read the histograms as gradients"),
    );
  });
  const legend = html("p", { class: "dim about" }, LEGEND);
  const table = html("table", {}, html("thead", {}, html("tr", {}, headings)), body);

  /** Picking a third run drops the first. */
  function pick(run, checked) {
    picked = [...picked.filter((other) => other !== run), ...(checked ? [run] : [])].slice(-2);
    drawPicked();
  }

  function drawPicked() {
    for (const [run, { box }] of rowsByRun) box.checked = picked.includes(run);
    compare.disabled = picked.length < 2;
    compare.title = picked.map(runLabel).join(" and ");
    compare.textContent = ["Pick two to compare", "Pick one more", "Compare the two"][picked.length];
  }

  /** Only one row is in the tab order, so that Tab gets past a long table. */
  function makeCurrent(row) {
    current = row;
    for (const other of rowsByRun.values()) {
      for (const control of other.controls) control.tabIndex = other === row ? 0 : -1;
    }
  }

  function onfocusin({ target }) {
    makeCurrent(shown.find(({ element }) => element.contains(target)));
  }

  function onkeydown(event) {
    const at = shown.indexOf(current);
    const moves = { ArrowUp: at - 1, ArrowDown: at + 1, Home: 0, End: shown.length - 1 };
    if (!Object.hasOwn(moves, event.key)) return;
    event.preventDefault();
    const controls = shown[moves[event.key]]?.controls;
    const below = controls?.[current.controls.indexOf(event.target)];
    (below?.hidden ? controls[1] : below)?.focus();
  }

  function drawRows(rows) {
    shown = rows.map((row) => {
      if (!rowsByRun.has(row.run)) {
        rowsByRun.set(row.run, createRow(row.run, { open, address, pick }));
      }
      rowsByRun.get(row.run).draw(row);
      return rowsByRun.get(row.run);
    });
    const elements = shown.map(({ element }) => element);
    if (elements.length !== body.rows.length || elements.some((one, at) => one !== body.rows[at])) {
      const focused = document.activeElement;
      fill(body, elements);
      focused.focus({ preventScroll: true });
    }
    makeCurrent(shown.includes(current) ? current : shown[0]);
  }

  function drawHeadings() {
    for (const one of headings.filter(({ dataset }) => dataset.key)) {
      const { key } = one.dataset;
      const orders = key === "run" ? ["ascending", "descending"] : ["descending", "ascending"];
      one.ariaSort = orders[[key, `-${key}`].indexOf(sort)] ?? null;
    }
  }

  return {
    element: html(
      "section",
      { class: "sweep", "aria-label": "All runs" },
      html("header", {}, title, counts, filter, compare),
      legend,
      offer,
      html("div", { class: "scroller", tabindex: -1 }, problems, table, nothing),
    ),

    /** Goes to the run that was last opened, or else to the first. */
    focus: () => (current?.controls[1] ?? filter).focus(),

    draw({ rows }, view, { problems: unread, histogram_globs: globs, chains }, canReread) {
      sort = view.sort ?? "finding";
      const names = rows.map(({ run }) => run);
      const matching = new Set(filterNames(names.map(runLabel), view.runs));
      const kept = rows.filter(({ run }) => matching.has(runLabel(run)));
      picked = picked.filter((run) => names.includes(run));
      drawRows(sorted(kept, sort));
      drawOffer(canReread && chains, view.join);
      drawHeadings();
      drawPicked();
      const [total, ...worst] = tally(rows, kept);
      [title.textContent, counts.textContent] = [total, worst.join(", ")];
      nothing.hidden = kept.length > 0;
      if (document.activeElement !== filter) filter.value = view.runs ?? "";
      drawProblems(unread, canReread ? globs : [], view.histograms);
    },
  };
}
