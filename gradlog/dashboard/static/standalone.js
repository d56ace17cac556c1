// The entry point of the self-contained page, on its own or in a notebook.

import { addressOf, NO_ADDRESS } from "./address.js";
import { mount } from "./app.js";
import { embeddedSource } from "./sources.js";

const source = await embeddedSource(document.getElementById("log").textContent);
const setDark = mount(source, parent === window ? addressOf(window) : NO_ADDRESS);
const preference = matchMedia("(prefers-color-scheme: dark)");
preference.addEventListener("change", () => setDark(preference.matches));
setDark(preference.matches);
