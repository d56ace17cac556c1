// The choices of how the tab reads a log: plain histograms as gradients, and launches as one run.

import { html } from "./dom.js";

export const readingOf = ({ histograms, join }) => ({
  histograms: histograms?.length ? histograms : undefined,
  join: join || undefined,
});

const button = (text, onclick) => html("button", { "data-key": text, onclick }, text);

/** `suggested` are the globs of histograms that are not read, and `chosen` those in use, if any. */
export function histogramChoice(suggested, chosen, open) {
  const globs = [...new Set([...(chosen ?? []), ...suggested])];
  const field = html(
    "textarea",
    {
      "aria-label": "Tags of gradient histograms",
      "data-key": "histograms",
      rows: globs.length,
      spellcheck: "false",
    },
    globs.join("\n"),
  );
  const choose = (histograms) => open({ histograms: histograms.length ? histograms : undefined });
  return html(
    "div",
    { class: "choice" },
    html("p", {}, "The tags that hold gradients: a pattern on each line, with * for the name."),
    field,
    html(
      "div",
      {},
      button("Read as gradients", () => choose(field.value.split("\n").filter(Boolean))),
      chosen && button("Leave them out", () => choose([])),
    ),
  );
}

/** `resumed` are the labels of the runs that continue an earlier folder. */
export function joinChoice(resumed, joined, open) {
  const [text, action] = joined
    ? ["The folders of a job's launches are read as one run.", "Read them apart"]
    : [`${resumed.at(-1)} continues an earlier folder.`, "Read resumed folders as one run"];
  const onclick = () => open({ join: joined ? undefined : 1 });
  return html("div", { class: "choice" }, html("p", {}, text), button(action, onclick));
}
