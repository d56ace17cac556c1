// Paints one row of the heat map. Missing cells stay clear, and show the hatching behind them.

import { COLOURS } from "./scales.js";

const pixel = ([red, green, blue]) =>
  new Uint32Array(Uint8Array.of(red, green, blue, 255).buffer)[0];

const PIXELS = COLOURS.map(pixel);
// These match --nonfinite and --zero in base.css. Stripes keep the first apart from the ramp
// for those who do not see red.
const NONFINITE = [pixel([240, 30, 70]), pixel([255, 205, 215])];
const ZERO = pixel([130, 135, 145]);
const WIDE_SPREAD = 100;

const colour = (value, scale) =>
  value === 0 && scale.log ? ZERO : PIXELS[Math.round(scale.place(value) * 255)];

/** Which of a row's tensors share the line of pixels at `y`: the first, and one after the last. */
export function membersAt(y, height, count) {
  const first = Math.floor((y * count) / height);
  return [first, Math.max(first + 1, Math.floor(((y + 1) * count) / height))];
}

/** `series` has one entry for each tensor of the row: undefined if this run lacks it. */
export function paintCells(canvas, height, series, timeline, scale) {
  const { width } = timeline;
  Object.assign(canvas, { width, height });
  const roomToSplit = height >= 3 * series.length;
  const image = new ImageData(width, height);
  const pixels = new Uint32Array(image.data.buffer);
  for (let slot = 0; slot < timeline.slots; slot++) {
    const cells = series.map((one) => one && timeline.extremes(one, slot));
    const [left, right] = [timeline.left(slot), timeline.left(slot + 1)];
    for (let y = 0; y < height; y++) {
      const [first, end] = membersAt(y, height, series.length);
      let cell;
      for (let member = first; member < end; member++) {
        if (cells[member]?.high > (cell?.high ?? -1)) cell = cells[member];
      }
      if (!cell) continue;
      if (cell.high === Infinity) {
        for (let x = left; x < right; x++) pixels[y * width + x] = NONFINITE[+((x + y) % 6 === 0)];
      } else {
        // A cell of several steps shows their peak, and beneath it a trough that is far lower.
        const lowerThird = roomToSplit && ((y * series.length) / height) % 1 >= 2 / 3;
        const value = lowerThird && cell.low * WIDE_SPREAD < cell.high ? cell.low : cell.high;
        pixels.fill(colour(value, scale), y * width + left, y * width + right);
      }
    }
  }
  canvas.getContext("2d").putImageData(image, 0, 0);
}
