// The controls that choose the runs to show.

import { fill, html } from "./dom.js";
import { whole } from "./format.js";
import { runLabel, runText } from "./labels.js";
import { menu } from "./menu.js";
import { ownerOf } from "./runs.js";

/** A `select` cuts a long name at its end, so the chosen one is drawn over it. */
function runMenu(label, choose) {
  const { element, show } = menu(label, choose);
  const chosen = html("div", { class: "chosen", "aria-hidden": "true" });
  element.classList.add("run-menu");
  element.append(chosen);
  return {
    element,
    show(options, name) {
      show(options, name);
      fill(chosen, name ? runText(name) : "None");
    },
  };
}

export function createPickers({ change, showRun }) {
  const all = html("button", { class: "all-runs", onclick: () => change({ table: "runs" }) });
  const run = runMenu("Run", showRun);
  const versus = runMenu("Compare with", (name) => change({ versus: name }));

  return {
    elements: [all, run.element, versus.element],

    draw(runs, view) {
      const owners = [view.run, view.versus].map((name) => ownerOf(name, runs));
      const options = runs
        .flatMap((one) => [one, ...(owners.includes(one) ? one.attempts : [])])
        .map(({ name }) => [name, runLabel(name)]);
      run.show(options, view.run);
      versus.show([["", "None"], ...options.filter(([name]) => name !== view.run)], view.versus);
      versus.element.hidden = options.length < 2;
      all.hidden = runs.length < 2;
      all.textContent = `All ${whole(runs.length)} runs`;
    },
  };
}
