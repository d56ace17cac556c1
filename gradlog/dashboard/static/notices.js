// Says what an address names that the log lacks, and when a run shown is an abandoned attempt.

import { fill, html, whenChanged } from "./dom.js";
import { stepRange } from "./format.js";
import { runLabel } from "./labels.js";
import { withAttempts } from "./runs.js";

function absent(name) {
  const [run, attempt] = name.split(/\/\/(?=\d+$)/);
  const what = attempt ? `earlier attempt ${attempt} of the run` : "run";
  return `This log has no ${what} “${runLabel(run)}”`;
}

/** Each notice's text, and the change of the view that settles it. */
function noticesOf(view, runs, [shown]) {
  const names = new Set(withAttempts(runs).map(({ name }) => name));
  const lacks = (name) => Boolean(name) && !names.has(name);
  const instead = shown ? ` Showing “${runLabel(shown.name)}” instead.` : "";
  return [
    lacks(view.run) && [`${absent(view.run)}.${instead}`, { run: shown?.name }],
    lacks(view.versus) && [`${absent(view.versus)} to compare with.`, { versus: "" }],
  ].filter(Boolean);
}

function abandonedText({ name, attempt: { number, abandoned } }) {
  const run = runLabel(name.replace(/\/\/\d+$/, ""));
  const lost = `A restart gave up its ${stepRange(...abandoned)}.`;
  return `This shows attempt ${number} of “${run}”, which was abandoned. ${lost}`;
}

export function createNotices(change) {
  const element = html("div", { class: "notices" });
  const show = whenChanged((notices, abandoned) =>
    fill(
      element,
      abandoned.map((text) => html("p", { class: "notice abandoned" }, text)),
      notices.map(([text, patch]) =>
        html(
          "div",
          { class: "notice" },
          html("p", { role: "alert" }, text),
          html("button", { onclick: () => change(patch) }, "Dismiss"),
        ),
      ),
    ),
  );
  return {
    element,
    draw(view, runs, shown) {
      const abandoned = shown.filter(({ attempt }) => attempt.abandoned);
      show(noticesOf(view, runs, shown), abandoned.map(abandonedText));
    },
  };
}
