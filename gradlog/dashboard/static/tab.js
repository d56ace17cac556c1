// The entry point in TensorBoard, which calls `render` in a frame of its own origin.

import { addressOf } from "./address.js";
import { mount } from "./app.js";
import { html } from "./dom.js";
import { serverSource } from "./sources.js";

const STYLESHEETS = ["base.css", "charts.css", "layout.css", "sidebar.css"];

export async function render() {
  // Charts are sized from the layout, so the styles come first.
  await Promise.all(
    STYLESHEETS.map(
      (name) =>
        new Promise((onload) =>
          document.head.append(
            html("link", { rel: "stylesheet", href: new URL(name, import.meta.url), onload }),
          ),
        ),
    ),
  );
  const setDark = mount(serverSource(), addressOf(parent));

  // TensorBoard tells plugins nothing of its theme, but marks its own body.
  const { body } = parent.document;
  const followTheme = () => setDark(body.classList.contains("dark-mode"));
  new MutationObserver(followTheme).observe(body, { attributeFilter: ["class"] });
  followTheme();
}
