// Attempts, findings, the setup, what was looked at, skipped or not read, and the picked batch.

import { attemptList } from "./attempts.js";
import { batchSection, pickedBatches } from "./batch.js";
import { fill, html, whenChanged } from "./dom.js";
import { ALL_STEPS } from "./fields.js";
import { findingCard } from "./findings.js";
import { counted, whole } from "./format.js";
import { runLabel, runText } from "./labels.js";
import { histogramChoice, joinChoice, readingOf } from "./reading.js";
import { ownerOf } from "./runs.js";
import { setupSection } from "./setup.js";
import { nameList } from "./widgets.js";

const MOST_OTHERS = 8;
const KEYS = [
  ["↑ ↓", "Move between layers"],
  ["Enter", "Open a layer, or fold a group"],
  ["← →", "Move between steps"],
  ["Shift ← →", "Move by exactly one step"],
  ["+ − 0", "Zoom in, out, or all the way out"],
  ["/", "Filter names"],
  ["Esc", "Close the layer view, then drop the pick"],
];
const TERMS = [
  ["traced", "The step has each tensor's norm before clipping, the loss and the rate."],
  ["logged", "The step has a full record: every tensor's histogram and figures."],
  ["clipped", "Your loop scaled the gradients down before the optimizer got them."],
];

const heading = (text, count) => html("h2", {}, text, count > 0 && html("small", {}, whole(count)));

const help = () =>
  html(
    "details",
    { class: "help" },
    html("summary", {}, "Mouse and keyboard"),
    html("p", {}, "Click a cell to open its layer. Drag across a chart to zoom."),
    html(
      "dl",
      {},
      KEYS.map(([keys, effect]) => [html("dt", {}, html("kbd", {}, keys)), html("dd", {}, effect)]),
    ),
  );

/** Leaves out what changes as a run grows, so that its list of attempts is seldom redrawn. */
const outline = ({ name, attempt, attempts }) => ({ name, attempt, attempts });

const scopeSection = (lines) => [
  heading("Looked at"),
  lines.map((line) => html("p", {}, line)),
  html(
    "dl",
    { class: "terms" },
    TERMS.map(([term, meaning]) => [html("dt", {}, term), html("dd", {}, meaning)]),
  ),
];

const problemSection = (problems) =>
  problems.length > 0 && [
    heading("Not read", problems.length),
    problems.map((text) => html("p", {}, text)),
  ];

function skippedSection(groups, severalRuns) {
  const list = ({ run, reason, names }) => {
    const about = [severalRuns && runLabel(run), counted(names.length, "tensor")];
    const summary = [reason, html("small", {}, about.filter(Boolean).join(", "))];
    return nameList(`skipped ${run} ${reason}`, summary, names);
  };
  return [
    heading("Skipped", groups.flatMap(({ names }) => names).length),
    html("p", { class: "dim" }, "Tensors that the latest logged step leaves out, and why."),
    groups.map(list),
    !groups.length && html("p", { class: "dim" }, "None."),
  ];
}

/** `open` replaces the view, `follow` goes to a finding's place, and `linkTo` gives its URL. */
export function createSidebar({ change, open, showRun, follow, linkTo, rejoin }) {
  const element = html("aside");

  /** Adds a section, and returns the function that draws `content` in it. */
  function section(name, content) {
    const part = element.appendChild(html("section", { class: name }));
    return whenChanged((...inputs) => fill(part, content(...inputs)));
  }

  const show = (place) => change({ ...place, ...ALL_STEPS });
  const drawAttempts = section("attempts", (runs, shown) => [
    runs.length > 0 && heading("Attempts"),
    runs.map((run) => attemptList(run, shown, { show, linkTo })),
  ]);
  const drawFindings = section("findings", (findings, severalRuns) => [
    heading("Findings", findings.length),
    findings.map((finding, at) => {
      const urgent = at === 0 && finding.rank > 0;
      return findingCard(finding, { severalRuns, urgent, follow, linkTo });
    }),
    !findings.length && html("p", { class: "clear" }, "No findings."),
  ]);
  const drawSetup = section("setup", setupSection);
  const drawScope = section("scope", scopeSection);
  const drawOthers = section("others", (runs) => [
    runs.length > 0 && heading("In other runs"),
    runs
      .slice(0, MOST_OTHERS)
      .map(([name, faults]) =>
        html(
          "button",
          { "data-key": `run ${name}`, onclick: () => showRun(name) },
          runText(name),
          html("small", {}, counted(faults, "finding")),
        ),
      ),
    runs.length > MOST_OTHERS &&
      html(
        "button",
        { "data-key": "more runs", onclick: () => change({ table: "runs" }) },
        `and ${counted(runs.length - MOST_OTHERS, "more run")}`,
      ),
  ]);
  const drawReading = section("reading", (globs, chains, { histograms, join }) => [
    (chains.length > 0 || join) && [heading("Resumed folders"), joinChoice(chains, join, rejoin)],
    (globs.length > 0 || histograms) && [
      heading("Plain histograms"),
      histogramChoice(globs, histograms, open),
    ],
  ]);
  const drawProblems = section("problems", problemSection);
  const drawSkipped = section("skipped", skippedSection);
  element.append(help());
  const drawBatches = section("batch", batchSection);

  return {
    element,
    draw({ tracks, view }, { runs, problems, histogram_globs: globs, chains }, canReread) {
      const shown = tracks.map(({ run }) => run.name);
      const severalRuns = shown.length > 1;
      // An attempt's notes give the name of its run, not its own.
      const gathered = (part) =>
        tracks.flatMap(({ run, notes }) => notes[part].map((one) => ({ ...one, run: run.name })));
      const owners = new Set(shown.map((name) => ownerOf(name, runs)));
      drawAttempts([...owners].filter(({ attempts }) => attempts.length).map(outline), shown);
      drawFindings(
        gathered("findings").sort((a, b) => b.rank - a.rank),
        severalRuns,
      );
      drawSetup(
        tracks.map(({ run: { name }, notes: { opening }, setups }) => ({ name, opening, setups })),
      );
      drawBatches(pickedBatches(tracks));
      drawScope(
        tracks.map(
          ({ run, notes }) => `${severalRuns ? `${runLabel(run.name)}: ` : ""}${notes.scope}.`,
        ),
      );
      drawOthers(
        runs
          .filter((run) => run.faults && !owners.has(run))
          .sort((a, b) => b.rank - a.rank)
          .map(({ name, faults }) => [name, faults]),
      );
      if (canReread) drawReading(globs, chains, readingOf(view));
      drawProblems(problems);
      drawSkipped(gathered("skipped"), severalRuns);
    },
  };
}
