// The findings, as marks on the step axis.

import { CHARACTER } from "./axis.js";
import { html, svg } from "./dom.js";
import { kindLabel, whole } from "./format.js";
import { runLabel } from "./labels.js";
import { followPointer } from "./pointer.js";

const HEIGHT = 16;
const RADIUS = 5;
const REPEAT_RADIUS = 3.5;

/** Moves marks to the left until none covers another, or else to the right. */
function spreadOut(marks) {
  let [limit, earlier] = [Infinity, marks.length];
  for (const mark of marks.toSorted((a, b) => b.x - a.x)) {
    mark.x = Math.max(Math.min(mark.x, limit), --earlier * 2 * RADIUS);
    limit = mark.x - 2 * RADIUS;
    Object.assign(mark, { left: mark.x - RADIUS, right: mark.x + RADIUS });
  }
}

const repeatsOf = ({ severity, repeats }) =>
  repeats.map((repeat) => ({ kind: "exploding", severity, ...repeat }));

/** Each finding in view, the worst first. It has a `label` if that would cover no other mark. */
function placeMarks({ notes, lanes, lead }) {
  const inView = (findings, radius) =>
    findings.flatMap((finding) => {
      const { axis } = lanes.find(({ model }) => model === finding.link.model) ?? lead;
      const x = axis.middle(finding.step);
      const mark = { finding, x, radius, left: x - radius, right: x + radius };
      return axis.holds(finding.step) ? [mark] : [];
    });
  const firsts = inView(notes.findings, RADIUS);
  spreadOut(firsts);
  // There may be hundreds of later spikes, so those stay at their steps and get no label.
  const marks = [...firsts, ...inView(notes.findings.flatMap(repeatsOf), REPEAT_RADIUS)];
  for (const mark of firsts) {
    const label = kindLabel(mark.finding.kind);
    const length = label.length * CHARACTER + RADIUS;
    const sides = [
      { left: mark.left, right: mark.right + length, anchor: "start" },
      { left: mark.left - length, right: mark.right, anchor: "end" },
    ];
    const isFree = ({ left, right }) =>
      left >= -RADIUS &&
      right <= lead.axis.width + RADIUS &&
      marks.every((other) => other === mark || other.right <= left || other.left >= right);
    const side = sides.find(isFree);
    if (side) Object.assign(mark, side, { label });
  }
  return marks;
}

function drawMark({ finding, x, radius, label, anchor }) {
  const beside = x + (anchor === "start" ? 1 : -1) * (RADIUS + 3);
  return svg(
    "g",
    { class: `mark ${finding.severity}${radius < RADIUS ? " repeat" : ""}` },
    svg("path", { d: `M${x},13l${-radius},${-1.8 * radius}h${2 * radius}z` }),
    label && svg("text", { x: beside, y: 12, "text-anchor": anchor }, label),
  );
}

/** Nothing if no run has a finding. */
export function findingMarks({ tracks }, open) {
  if (tracks.every(({ notes }) => !notes.findings.length)) return null;
  const chart = (track) => {
    const marks = placeMarks(track);
    const findingAt = (x) =>
      marks
        .filter(({ left, right }) => left - 2 <= x && x <= right + 2)
        .sort((a, b) => Math.abs(a.x - x) - Math.abs(b.x - x))[0]?.finding;
    // The side panel lists the same findings for the keyboard and for screen readers.
    const plot = svg(
      "svg",
      { height: HEIGHT, "aria-hidden": "true" },
      marks.toReversed().map(drawMark),
    );
    return followPointer(plot, {
      describe(x) {
        const { kind, name, step, message } = findingAt(x) ?? {};
        const subtitle = `${runLabel(track.run.name)}, step ${kind && whole(step)}. ${message}`;
        return kind && { title: `${kindLabel(kind)}: ${name}`, subtitle, lines: [] };
      },
      pick: (x) => findingAt(x) && open(findingAt(x).link),
    });
  };
  const side = html("div", { class: "side" }, html("h3", {}, "Findings"));
  return html("div", { class: "tracks marks" }, side, tracks.map(chart));
}
