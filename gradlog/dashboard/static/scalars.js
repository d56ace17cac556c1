// Chooses which of the user's own scalars the story shows.

import { fill, html, whenChanged } from "./dom.js";

export function createScalarChoice(change) {
  const checked = () => [...list.querySelectorAll(":checked")].map((box) => box.value);
  const list = html("div", {
    class: "scalars",
    id: "scalars",
    popover: "",
    role: "group",
    "aria-label": "Scalars",
    onchange: () => change({ scalars: checked() }),
    onbeforetoggle() {
      const { left, bottom } = button.getBoundingClientRect();
      list.style.inset = `${bottom + 4}px auto auto ${left}px`;
    },
  });
  const button = html("button", { popovertarget: list.id }, "Scalars");
  const offer = whenChanged((tags) =>
    fill(
      list,
      tags.map((tag) =>
        html(
          "label",
          {},
          html("input", { type: "checkbox", value: tag, "data-key": `scalar ${tag}` }),
          tag,
        ),
      ),
    ),
  );

  return {
    elements: [button, list],
    draw({ tracks, scalars }) {
      const tags = [...new Set(tracks.flatMap((track) => track.tags))];
      button.hidden = !tags.length;
      offer(tags);
      for (const box of list.querySelectorAll("input")) box.checked = scalars.includes(box.value);
    },
  };
}
