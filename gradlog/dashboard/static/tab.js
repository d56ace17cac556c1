// The entry point in TensorBoard, which calls `render` in a frame of its own origin.

import { addressOf } from "./address.js";
import { mount } from "./app.js";
import { html } from "./dom.js";
import { serverSource } from "./sources.js";

const LISTING_MS = 3000;

/** TensorBoard lists its tabs once, so this presses its reload button when others have data. */
async function followTabs(known) {
  let active = known;
  try {
    if (!document.hidden && innerWidth) {
      const plugins = await (await fetch("../../plugins_listing")).json();
      active = Object.keys(plugins)
        .filter((name) => plugins[name].enabled)
        .join();
      if (active && active !== known) parent.document.querySelector(".reload-button").click();
    }
  } catch {
    // The app already says when TensorBoard does not answer.
  }
  setTimeout(followTabs, LISTING_MS, active);
}

export async function render() {
  // Charts are sized from the layout, so the styles come first.
  const href = new URL("styles.css", import.meta.url);
  await new Promise((onload) =>
    document.head.append(html("link", { rel: "stylesheet", href, onload })),
  );
  const setDark = mount(serverSource, addressOf(parent));

  // TensorBoard tells plugins nothing of its theme, but marks its own body.
  const { body } = parent.document;
  const followTheme = () => setDark(body.classList.contains("dark-mode"));
  new MutationObserver(followTheme).observe(body, { attributeFilter: ["class"] });
  followTheme();
  followTabs();
}
