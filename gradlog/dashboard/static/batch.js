// The batch of the picked step.

import { html } from "./dom.js";
import { counted, number, whole } from "./format.js";
import { shortRunLabel } from "./labels.js";

// A batch that was seen has NaN for its magnitude only if it held one.
const magnitude = (value) =>
  Number.isNaN(value) ? "NaN" : value === Infinity ? "inf" : number(value, 4);

function figuresOf({ steps, rows, absmax, digests, is_whole: isWhole }, step) {
  const at = steps.indexOf(step);
  if (at < 0) return { absent: isWhole ? "Not seen at this step." : "Not kept in this page." };
  const size = Number.isNaN(rows[at]) ? "" : `${counted(rows[at], "row")}, `;
  return { text: `${size}largest magnitude ${magnitude(absmax[at])}`, digest: digests[at] };
}

/** One for each model whose inputs the log has seen, if a step is picked. */
export function pickedBatches(tracks) {
  return tracks.flatMap(({ run, lanes }) =>
    lanes
      .filter(({ batches }) => batches)
      .map(({ model, step, batches }) => ({
        whose: [tracks.length > 1 && shortRunLabel(run.name), model].filter(Boolean).join(", "),
        step,
        ...figuresOf(batches, step),
      })),
  );
}

export const batchSection = (batches) =>
  batches.map(({ whose, step, absent, text, digest }) =>
    html(
      "div",
      {},
      html("h2", {}, `Batch at step ${whole(step)}`, whose && html("small", {}, whose)),
      absent
        ? html("p", { class: "dim" }, absent)
        : [html("p", {}, text), html("p", { class: "dim" }, "digest ", html("code", {}, digest))],
    ),
  );
