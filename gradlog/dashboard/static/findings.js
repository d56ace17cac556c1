// The card of one finding.

import { breakable } from "./breakable.js";
import { html } from "./dom.js";
import { counted, kindLabel, whole } from "./format.js";
import { runLabel } from "./labels.js";
import { link, unfolding } from "./widgets.js";

// A list of more later spikes than this starts folded.
const FEW_REPEATS = 12;

const list = (name, items) =>
  html(
    "ul",
    { class: name },
    items.map((item) => html("li", {}, item)),
  );

/** The card names its run if `severalRuns`, and its advice starts unfolded if `urgent`. */
export function findingCard(finding, { severalRuns, urgent, follow, linkTo }) {
  const { kind, severity, run, name, step, phase, message, advice, tensors } = finding;
  const { carriers, repeats, rowless } = finding;
  const key = JSON.stringify([run, kind, name, step]);
  const where = [severalRuns && runLabel(run), `step ${whole(step)}`, phase];

  function linkOf(part, target, ...children) {
    const place = { ...target, run };
    return link({ key: key + part, href: linkTo(place), follow: () => follow(place) }, children);
  }
  const carrier = (one) => [
    linkOf(` carrier ${one.name}`, one.link, breakable(one.name)),
    html("span", {}, one.share),
  ];
  const repeat = (one) => linkOf(` repeat ${one.step}`, one.link, `step\u00a0${whole(one.step)}`);
  const unlinked = new Set(rowless);
  const tensor = (layer) =>
    unlinked.has(layer)
      ? breakable(layer)
      : linkOf(` tensor ${layer}`, { ...finding.link, layer }, breakable(layer));

  return html(
    "article",
    { class: `finding ${severity}` },
    linkOf(
      "",
      finding.link,
      html(
        "span",
        { class: "kind" },
        html("b", {}, kindLabel(kind)),
        html("span", { class: "severity" }, severity),
      ),
      html("span", { class: "place" }, breakable(name)),
      html("small", {}, where.filter(Boolean).join(", ")),
    ),
    html("p", {}, message),
    carriers.length > 1 &&
      html("div", {}, html("small", {}, "Share of the rise"), list("carriers", carriers.map(carrier))),
    repeats.length > 0 &&
      unfolding(
        `${key} repeats`,
        repeats.length > 1 ? "Later spikes" : "A later spike",
        () => list("repeats", repeats.map(repeat)),
        repeats.length <= FEW_REPEATS,
      ),
    unfolding(`${key} advice`, "What to try", () => html("p", {}, advice), urgent),
    tensors.length > 1 &&
      unfolding(
        `${key} tensors`,
        `${counted(tensors.length, "tensor")} affected`,
        () => list("names", tensors.map(tensor)),
      ),
  );
}
