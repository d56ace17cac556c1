// One run's row in the table. Its elements last, so a live update keeps the focus and a click.

import { breakable } from "./breakable.js";
import { fill, html } from "./dom.js";
import { kindLabel, number, percent, whole } from "./format.js";
import { runLabel } from "./labels.js";
import { createSparkline } from "./sparkline.js";

const figure = (value) =>
  Number.isFinite(value) ? number(value) : String(value).replace("Infinity", "inf");

/** The keys are those of a row from sweep.py. */
export const FIGURES = {
  last_step: { label: "Last step", format: whole, about: "in the log" },
  loss: { label: "Loss", format: figure, about: "last batch" },
  lr: { label: "Learning rate", format: figure, about: "last, highest group" },
  norm: { label: "Gradient norm", format: figure, about: "last, all tensors" },
  clip_rate: { label: "Clipped", format: percent, about: "share of updates" },
};

const described = ({ step, model, norm, bad }) =>
  `Norm ${bad ? "NaN or inf" : number(norm)} at step ${whole(step)}${model ? ` of ${model}` : ""}`;

/** `open` shows a view of a run, `address` gives its URL, and `pick` is told of the checkbox. */
export function createRow(run, { open, address, pick }) {
  let drawn;
  const box = html("input", {
    type: "checkbox",
    "aria-label": `Compare ${runLabel(run)}`,
    onchange: () => pick(run, box.checked),
  });
  const name = html("a", {}, breakable(runLabel(run)));
  const [kind, place, more, attempt] = ["b", "span", "small", "small"].map((tag) => html(tag));
  const finding = html("a", {}, kind, " ", place, " ", more);
  const none = html("span", { class: "dim" });
  const sparkline = createSparkline();
  const onpointermove = ({ clientX }) => (spark.title = described(sparkline.peakNear(clientX)));
  const spark = html("a", { onpointermove }, sparkline.element);
  const figures = Object.values(FIGURES).map(({ label }) =>
    html("td", { class: "figure", "data-label": label }),
  );
  const element = html(
    "tr",
    { onclick },
    html("td", { class: "pick" }, html("label", {}, box)),
    html("th", { scope: "row" }, name, " ", attempt),
    html("td", { class: "worst" }, finding, none),
    html("td", { class: "spark" }, spark),
    figures,
  );

  const alone = (view) => ({ ...view, run, versus: "" });
  const atPoint = ({ step, model }) => alone({ step, model });

  function onclick(event) {
    const { target, ctrlKey, metaKey, shiftKey, detail: clicks, clientX } = event;
    if (ctrlKey || metaKey || shiftKey || target.closest(".pick")) return;
    // Selecting a figure to copy it ends in a click too.
    if (!target.closest("a") && !getSelection().isCollapsed) return;
    event.preventDefault();
    if (finding.contains(target)) return open(alone(drawn.link));
    if (!spark.contains(target)) return open(alone());
    open(atPoint(clicks ? sparkline.peakNear(clientX) : sparkline.peak()));
  }

  function drawFinding({ findings, severity, finding: worst, layer, finding_step: step, link }) {
    [finding.hidden, none.hidden] = [!findings, findings > 0];
    if (!findings) return;
    Object.assign(finding, { href: address(alone(link)), className: severity });
    kind.textContent = `${severity}: ${kindLabel(worst)}`;
    fill(place, layer && ["in ", breakable(layer), " "], `at step\u00a0${whole(step)}`);
    more.textContent = findings > 1 ? `and ${findings - 1} more` : "";
  }

  function drawSpark({ sparks }) {
    sparkline.draw(sparks);
    const peak = sparkline.peak();
    spark.hidden = !peak;
    if (!peak) return;
    spark.href = address(atPoint(peak));
    spark.ariaLabel = described(peak);
  }

  function drawFigures(row) {
    Object.entries(FIGURES).forEach(([key, { format }], at) => {
      const [cell, known, value] = [figures[at], row[key] !== null, Number(row[key])];
      cell.textContent = known ? format(value) : "unknown";
      cell.classList.toggle("dim", !known);
      cell.classList.toggle("error", !Number.isFinite(value));
    });
  }

  return {
    element,
    box,
    controls: [box, name, finding, spark],
    draw(row) {
      if (row === drawn) return;
      drawn = row;
      name.href = address(alone());
      attempt.textContent = row.attempt > 1 ? `attempt ${row.attempt}` : "";
      none.textContent = row.too_short ? "Too short to judge" : "None";
      none.title = `Looked at ${row.scope}`;
      drawFinding(row);
      drawSpark(row);
      drawFigures(row);
    },
  };
}
