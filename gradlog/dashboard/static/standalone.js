// The entry point of the self-contained page, on its own or in a notebook.

import { addressOf, NO_ADDRESS } from "./address.js";
import { mount } from "./app.js";
import { embeddedSource } from "./sources.js";

const preference = matchMedia("(prefers-color-scheme: dark)");
let notebookText;
let setDark;

function isLight(colour) {
  const pixel = new OffscreenCanvas(1, 1).getContext("2d");
  pixel.fillStyle = colour;
  pixel.fillRect(0, 0, 1, 1);
  const [red, green, blue] = pixel.getImageData(0, 0, 1, 1).data;
  return red + green + blue > 3 * 127;
}

/** A notebook with light text is dark. Elsewhere the browser decides. */
const followTheme = () => setDark?.(notebookText ? isLight(notebookText) : preference.matches);

// notebook.py sends the colour, perhaps before the log is unpacked.
addEventListener("message", ({ source, data }) => {
  if (source !== parent || data === notebookText || !CSS.supports("color", data)) return;
  notebookText = data;
  followTheme();
});
preference.addEventListener("change", followTheme);

const source = await embeddedSource(document.getElementById("log").textContent);
setDark = mount(() => source, parent === window ? addressOf(window) : NO_ADDRESS);
followTheme();
