// What is shown while there is nothing to draw, or while what is drawn is behind the log.

import { fill, html, whenChanged } from "./dom.js";
import { histogramChoice } from "./reading.js";

const megabytes = (bytes) => (bytes / 1e6).toLocaleString("en-US", { maximumFractionDigits: 0 });

function progress({ done, total }) {
  return [
    html("h1", {}, "Reading event files"),
    html("progress", {
      "aria-label": "Reading event files",
      max: total || 1,
      value: total ? done : null,
    }),
    html(
      "p",
      {},
      done < total
        ? `${megabytes(done)} of ${megabytes(total)} MB`
        : `Looking for ${total ? "faults" : "runs"}`,
    ),
  ];
}

function howToLog() {
  return [
    html("h1", {}, "No gradients logged yet"),
    html("p", {}, "Attach gradlog before your training loop, on PyTorch or MXNet Gluon:"),
    html(
      "pre",
      {},
      "from gradlog import GradLogger\n\n",
      html("b", {}, "GradLogger(writer).attach(net)"),
    ),
    html(
      "p",
      {},
      html("code", {}, "writer"),
      " is your SummaryWriter, or the name of a directory.",
    ),
  ];
}

function onlyHistograms(globs, chosen, open) {
  return [
    html(
      "h1",
      {},
      chosen ? `No histogram matches ${chosen.join(" or ")}` : "This log has plain histograms",
    ),
    html("p", {}, "Gradients logged with add_histogram give a heat map and findings too."),
    histogramChoice(globs, chosen, open),
  ];
}

export function createPlaceholder(open) {
  const element = html("div", { class: "placeholder" });
  const draw = ({ logdir, problems, histogram_globs: globs = [] }, loading, chosen) =>
    loading
      ? fill(element, progress(loading))
      : fill(
          element,
          globs.length || chosen ? onlyHistograms(globs, chosen, open) : howToLog(),
          logdir && html("p", {}, "Looked in ", html("code", {}, logdir)),
          problems.map((problem) => html("p", { class: "problem" }, problem)),
        );
  return { element, draw: whenChanged(draw) };
}

export function createBanner() {
  const alert = html("p", { class: "banner", role: "alert", hidden: "" });
  const bar = html("progress", { class: "later", "aria-label": "Reading new events", hidden: "" });
  const causeOf = ({ name, message }) =>
    name === "TypeError" ? `No answer from TensorBoard (${message}).` : message;
  return {
    element: html("div", {}, bar, alert),
    isReporting: () => !alert.hidden,
    report(error) {
      alert.hidden = !error;
      if (error) fill(alert, `${causeOf(error)} Trying again.`);
    },
    showProgress(loading) {
      const { done = 0, total = 0 } = loading || {};
      Object.assign(bar, { hidden: !total, max: total || 1, value: done });
    },
  };
}
