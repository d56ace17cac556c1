// Runs' names as people read them.

import { html } from "./dom.js";

// A number or a run of letters, each with the punctuation before it.
const WORDS = /[^\p{L}\d]*(?:\d+(?:\.\d+)?(?:e[-+]?\d+)?|\p{L}+)|.+/gsu;

let labels = new Map();
let shownLabels = [];

/** `runs` is every run and attempt of the log, and `shown` those on the screen. */
export function learnLabels(runs, shown) {
  labels = new Map(runs.map(({ name, label }) => [name, label]));
  shownLabels = shown.map(({ name }) => runLabel(name));
}

export const runLabel = (name) => labels.get(name) ?? name;

/** How many words two labels begin with in common. */
function sharedWords(words, other) {
  const others = other.match(WORDS);
  const at = words.findIndex((word, place) => word !== others[place]);
  return at < 0 ? words.length - 1 : at;
}

/** A compared run's label, without the folders that it shares with the other. */
export function shortRunLabel(name) {
  const folders = runLabel(name).split("/");
  const isShared = (folder, at) => shownLabels.every((label) => label.split("/")[at] === folder);
  const own = folders.findIndex((folder, at) => !isShared(folder, at));
  return folders.slice(own).join("/");
}

/** A label that, when it does not fit, keeps the word in which it differs from its nearest rival. */
export function runText(name) {
  const label = runLabel(name);
  const words = label.match(WORDS);
  const compared = shownLabels.length > 1 && shownLabels.includes(label);
  const rivals = compared ? shownLabels : [...labels.values()];
  const at = rivals
    .filter((other) => other !== label)
    .reduce((most, other) => Math.max(most, sharedWords(words, other)), 0);
  const parts = [words.slice(0, at), [words[at]], words.slice(at + 1)];
  return html(
    "span",
    { class: "name run-name" },
    parts.map((part) => html("span", {}, html("bdi", { dir: "ltr" }, part.join("")))),
  );
}
