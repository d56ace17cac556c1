// A labelled list of choices.

import { fill, html, whenChanged } from "./dom.js";

export function menu(label, choose) {
  const select = html("select", { "aria-label": label, onchange: () => choose(select.value) });
  const setOptions = whenChanged((options) =>
    fill(
      select,
      options.map(([value, text]) => html("option", { value }, text)),
    ),
  );
  return {
    element: html("label", {}, html("span", {}, label), select),

    /** `options` are pairs of a value and its text. */
    show(options, value = "") {
      setOptions(options);
      if (select.value !== value) select.value = value;
    },
  };
}
