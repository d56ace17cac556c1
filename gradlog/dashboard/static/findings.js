// The card of one finding.

import { html } from "./dom.js";
import { counted, kindLabel, whole } from "./format.js";
import { runLabel } from "./labels.js";
import { link, nameList, unfolding } from "./widgets.js";

/** The card names its run if `severalRuns`, and its advice starts unfolded if `urgent`. */
export function findingCard(finding, { severalRuns, urgent, follow, linkTo }) {
  const { kind, severity, run, name, step, phase, message, advice, tensors } = finding;
  const key = JSON.stringify([run, kind, name, step]);
  const place = { ...finding.link, run };
  const where = [severalRuns && runLabel(run), `step ${whole(step)}`, phase];
  return html(
    "article",
    { class: `finding ${severity}` },
    link(
      { key, href: linkTo(place), follow: () => follow(place) },
      html(
        "span",
        { class: "kind" },
        html("b", {}, kindLabel(kind)),
        html("span", { class: "severity" }, severity),
      ),
      html("span", { class: "place" }, name),
      html("small", {}, where.filter(Boolean).join(", ")),
    ),
    html("p", {}, message),
    unfolding(`${key} advice`, "What to try", () => html("p", {}, advice), urgent),
    tensors.length > 1 &&
      nameList(`${key} tensors`, `${counted(tensors.length, "tensor")} affected`, tensors),
  );
}
