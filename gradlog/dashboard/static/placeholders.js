// What is shown while there is nothing to draw.

import { html } from "./dom.js";

const megabytes = (bytes) => (bytes / 1e6).toLocaleString("en-US", { maximumFractionDigits: 0 });

export function progress({ done, total }) {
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

export function emptyState({ logdir, problems }) {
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
    logdir && html("p", {}, "Looked in ", html("code", {}, logdir)),
    problems.map((problem) => html("p", { class: "problem" }, problem)),
  ];
}
