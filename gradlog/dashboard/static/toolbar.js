// The controls above the heat map.

import { fill, html, whenChanged } from "./dom.js";
import { runLabel, stepRange } from "./format.js";
import { legend } from "./legend.js";
import { METRICS } from "./metrics.js";

function menu(label, choose) {
  const select = html("select", { "aria-label": label, onchange: () => choose(select.value) });
  const setOptions = whenChanged((options) =>
    fill(
      select,
      options.map(([value, text]) => html("option", { value }, text)),
    ),
  );
  return {
    element: html("label", {}, html("span", {}, label), select),
    show(options, value = "") {
      setOptions(options);
      if (select.value !== value) select.value = value;
    },
  };
}

export function createToolbar({ change, showRun }) {
  const run = menu("Run", showRun);
  const versus = menu("Compare with", (name) => change({ versus: name }));
  const metric = menu("Colour by", (name) => change({ metric: name }));
  const filter = html("input", {
    type: "search",
    placeholder: "such as attn*weight",
    spellcheck: "false",
    oninput: () => change({ filter: filter.value || undefined }),
  });
  const button = (text, patch) => html("button", { onclick: () => change(patch) }, text);
  const folding = html(
    "div",
    { class: "buttons" },
    button("Unfold all", { fold: "none", toggled: undefined }),
    button("Fold all", { fold: "all", toggled: undefined }),
  );
  const zoom = button("", { from: undefined, to: undefined });
  const key = html("div", { class: "key legend", role: "group", "aria-label": "Legend" });

  return {
    filter,
    element: html(
      "header",
      { class: "toolbar" },
      html(
        "div",
        { class: "menus" },
        run.element,
        versus.element,
        metric.element,
        html("label", { class: "filter" }, html("span", {}, "Filter names"), filter),
      ),
      html("div", { class: "under" }, folding, key, zoom),
    ),

    draw({ runs, tracks, view, rows, scale }) {
      const named = runs.map(({ name }) => [name, runLabel(name)]);
      run.show(named, view.run);
      versus.show([["", "None"], ...named.filter(([name]) => name !== view.run)], view.versus);
      versus.element.hidden = runs.length < 2;
      const logged = tracks.flatMap((track) => track.run.metrics);
      metric.show(
        Object.entries(METRICS).map(([name, { label }]) => [
          name,
          logged.includes(name) ? label : `${label} (not logged)`,
        ]),
        view.metric,
      );
      if (document.activeElement !== filter) filter.value = view.filter ?? "";
      for (const one of folding.children) one.disabled = !rows.some((row) => row.group);
      zoom.hidden = view.from === undefined || view.to === undefined;
      if (!zoom.hidden) fill(zoom, `Zoom out from ${stepRange(view.from, view.to)}`);
      fill(key, rows.length > 0 && legend(scale));
    },
  };
}
