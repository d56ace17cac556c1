// A tensor's name in a column that may be too narrow for it.

import { html } from "./dom.js";

// A name parts around each number, and before its last word.
const PARTING = /(\d+[./]?)|(?<=[./])(?=[^./]*$)/;
// In em: what is left of a piece that is cut as far as it can be, and a margin for rounding.
const ELLIPSIS = 1.05;
const SPARE = 0.15;
const SIZE = 12;

const ruler = new OffscreenCanvas(1, 1).getContext("2d");
let family;

function widthOf(text, isBold) {
  family ??= getComputedStyle(document.body).fontFamily;
  ruler.font = `${isBold ? 600 : 400} ${SIZE}px ${family}`;
  return ruler.measureText(text).width / SIZE;
}

function piecesOf(text, isShared, isBold) {
  return text
    .split(PARTING)
    .map((part, at) => ({ text: part, isShared, isNumber: at % 2 === 1 }))
    .filter((piece) => piece.text)
    .map((piece) => ({ ...piece, width: widthOf(piece.text, isBold) }));
}

/**
 * The whole name, of which the first `shared` characters are its group's. Its numbers tell one
 * layer from the next, so only the text between them gives way, from left to right. It is laid out
 * inline, so that it is copied as one line.
 */
export function pathText(name, shared, isBold) {
  const pieces = [
    ...piecesOf(name.slice(0, shared), true, false),
    ...piecesOf(name.slice(shared), false, isBold),
  ];
  let others = pieces.reduce((sum, { width }) => sum + width, SPARE);
  const spans = pieces.map(({ text, width, isShared, isNumber }) => {
    const kind = isShared ? "shared" : "";
    if (isNumber) return html("span", { class: kind }, text);
    const style = `max-width:max(${ELLIPSIS}em,100% - ${(others - width).toFixed(2)}em)`;
    others -= Math.max(width - ELLIPSIS, 0);
    return html("span", { class: `piece ${kind}`, style }, text);
  });
  return html("span", { class: "path" }, spans);
}
