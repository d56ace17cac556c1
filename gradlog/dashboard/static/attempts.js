// Lists the attempts of a run that was restarted, to open or to compare.

import { html } from "./dom.js";
import { counted, stepRange } from "./format.js";
import { runLabel } from "./labels.js";
import { link, unfolding } from "./widgets.js";

const MOST_UNFOLDED = 3;
const MINUTES = { dateStyle: "medium", timeStyle: "short" };

function described({ first_step: first, began, abandoned }) {
  const time = new Date(began * 1000).toLocaleString(undefined, MINUTES);
  return [
    html("small", {}, `From ${stepRange(first, first)}, ${time}`),
    abandoned && html("small", {}, `Abandoned: ${stepRange(...abandoned)}`),
  ];
}

/** `shown` names the runs on the screen, the main one first. */
export function attemptList(run, shown, { show, linkTo }) {
  function item({ name, attempt }) {
    const action = (text, place) =>
      link(
        { key: `attempt ${name} ${text}`, href: linkTo(place), follow: () => show(place) },
        text,
      );
    return html(
      "li",
      { "aria-current": shown.includes(name) && "true" },
      html("b", {}, attempt.abandoned ? `Attempt ${attempt.number}` : "Latest"),
      (name !== shown[0] || shown.length > 1) && action("Open", { run: name, versus: "" }),
      !shown.includes(name) && action("Compare", { run: shown[0], versus: name }),
      described(attempt),
    );
  }

  const list = (attempts) => html("ul", {}, attempts.map(item));
  const newestFirst = [...run.attempts, run].reverse();
  const older = newestFirst.slice(MOST_UNFOLDED);
  const earlier = run.attempt.number - 1;
  const leftOut = earlier - run.attempts.length;
  return [
    html("p", {}, `${runLabel(run.name)} has ${counted(earlier, "earlier attempt")}.`),
    list(newestFirst.slice(0, MOST_UNFOLDED)),
    older.length > 0 && unfolding(`attempts ${run.name}`, "Older", () => list(older)),
    leftOut > 0 &&
      html("p", { class: "dim" }, `The TensorBoard tab also has ${counted(leftOut, "older one")}.`),
  ];
}
