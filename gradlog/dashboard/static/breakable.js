// Long names that wrap.

import { html } from "./dom.js";

/** It wraps between its parts, and not inside a number such as 0.01. */
export const breakable = (name) =>
  name.split(/(?<=[/,])|(?<=\.)(?!\d)/).map((part) => [part, html("wbr")]);
