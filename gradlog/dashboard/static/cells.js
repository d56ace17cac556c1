// Paints one row of a heat map. Missing cells stay clear, and show the hatching behind them.

const pixel = ([red, green, blue]) => (255 << 24) | (blue << 16) | (green << 8) | red;

// These match --nonfinite and --zero in base.css. Stripes keep the first apart from the ramp
// for those who do not see red.
const NONFINITE = [pixel([240, 30, 70]), pixel([255, 205, 215])];
const ZERO = pixel([130, 135, 145]);
// A step stands out when it is this many times above its neighbours, or below them.
const SPIKE = 3;
const DIP = 100;

/** Which of a row's series share the line of pixels at `y`: the first, and one after the last. */
function membersAt(y, height, count) {
  const first = Math.floor((y * count) / height);
  return [first, Math.max(first + 1, Math.floor(((y + 1) * count) / height))];
}

const inLowerThird = (y, height, count) =>
  height >= 3 * count && ((y * count) / height) % 1 >= 2 / 3;

/** A series' cell in each slot. `usual` is the lower peak of the two cells beside it. */
function cellsOf(series) {
  const cells = series.timeline.map((slot) => series.timeline.extremes(series, slot));
  cells.forEach((cell, slot) => {
    const beside = [cells[slot - 1]?.high, cells[slot + 1]?.high].filter((high) => high >= 0);
    cell.usual = Math.min(...beside);
  });
  return cells;
}

/**
 * The `value` that a cell shows, and its `step`. The lower third of a cell of several steps shows
 * what the rest would hide: a spike beside a NaN, or a dip.
 */
function shownBy({ high, low, peak, trough, nonfinite, usual }, lowerThird, { isRatio }) {
  if (nonfinite !== undefined) {
    const hidesSpike = lowerThird && high > usual * SPIKE;
    return hidesSpike ? { value: high, step: peak } : { value: Infinity, step: nonfinite };
  }
  const showsDip = isRatio
    ? low * high < 1 && (lowerThird || high < SPIKE)
    : lowerThird && low * DIP < Math.min(high, usual);
  return showsDip ? { value: low, step: trough } : { value: high, step: peak };
}

/** What is painted at a point: the `member` with the highest value there, its `slot` and `cell`. */
export function cellAt(x, y, height, series, scale) {
  const [first, end] = membersAt(y, height, series.length);
  let best = { member: first, slot: -1 };
  for (let member = first; member < end; member++) {
    const slot = series[member]?.timeline.slotAt(x) ?? -1;
    if (slot < 0) continue;
    const cell = cellsOf(series[member])[slot];
    const shown = shownBy(cell, inLowerThird(y, height, series.length), scale);
    if (best.slot < 0 || shown.value > (best.value >= 0 ? best.value : -1))
      best = { member, slot, cell, ...shown };
  }
  return best;
}

/** Each of `series` has its `timeline`, or is undefined if this run lacks the tensor. */
export function paintCells(canvas, width, height, series, scale) {
  Object.assign(canvas, { width, height });
  const image = new ImageData(width, height);
  const pixels = new Uint32Array(image.data.buffer);
  const colours = scale.colours().map(pixel);
  const cells = series.map((one) => one && cellsOf(one));
  const highest = new Float64Array(width);
  for (let y = 0; y < height; y++) {
    const [first, end] = membersAt(y, height, series.length);
    const lowerThird = inLowerThird(y, height, series.length);
    highest.fill(-1);
    for (let member = first; member < end; member++) {
      cells[member]?.forEach((cell, slot) => {
        const { value } = shownBy(cell, lowerThird, scale);
        const { timeline } = series[member];
        const colour =
          value === 0 && scale.log ? ZERO : colours[Math.round(scale.place(value) * 255)];
        for (let x = timeline.left(slot); x < timeline.right(slot); x++) {
          if (!(value > highest[x])) continue;
          highest[x] = value;
          pixels[y * width + x] = value === Infinity ? NONFINITE[+((x + y) % 6 === 0)] : colour;
        }
      });
    }
  }
  canvas.getContext("2d").putImageData(image, 0, 0);
}
