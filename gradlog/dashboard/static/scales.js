// Values to places between 0 and 1, and places to colours.

import { factor, number, percent, powerOfTen } from "./format.js";

// Viridis (public domain): even in lightness, and readable with any colour vision.
const VIRIDIS = [
  [68, 1, 84],
  [71, 45, 123],
  [59, 82, 139],
  [44, 114, 142],
  [33, 145, 140],
  [40, 174, 128],
  [94, 201, 98],
  [173, 220, 48],
  [253, 231, 37],
];

// Blue for less and orange for more. Their middle is close to the paper, so that change stands out.
const DIVERGING = {
  light: [
    [20, 70, 160],
    [110, 165, 225],
    [238, 239, 241],
    [250, 165, 70],
    [165, 55, 0],
  ],
  dark: [
    [160, 210, 255],
    [55, 115, 195],
    [52, 54, 60],
    [210, 115, 25],
    [255, 225, 140],
  ],
};

/** 256 colours along some stops. */
function ramp(stops) {
  return Array.from({ length: 256 }, (_, level) => {
    const along = (level / 255) * (stops.length - 1);
    const stop = Math.min(Math.floor(along), stops.length - 2);
    return stops[stop].map((from, i) =>
      Math.round(from + (stops[stop + 1][i] - from) * (along - stop)),
    );
  });
}

const RAMPS = { size: ramp(VIRIDIS), light: ramp(DIVERGING.light), dark: ramp(DIVERGING.dark) };

export const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

/** A log scale from 10**low to 10**high. */
export function logScale(low, high) {
  return {
    log: true,
    colours: () => RAMPS.size,
    place: (value) => clamp((Math.log10(value) - low) / (high - low), 0, 1),
    ticks(most) {
      const stride = Math.max(1, Math.ceil((high - low + 1) / most));
      const ticks = [];
      for (let power = Math.ceil(low / stride) * stride; power <= high; power += stride) {
        ticks.push({ place: (power - low) / (high - low), label: powerOfTen(power) });
      }
      return ticks;
    },
  };
}

export const SHARE_SCALE = {
  log: false,
  colours: () => RAMPS.size,
  place: (share) => share,
  ticks: () => [0, 0.5, 1].map((place) => ({ place, label: percent(place) })),
};

/** For ratios: as many decades on either side of 1 as the values need, up to three. */
export function ratioScale(arrays) {
  const { quantile } = decades(arrays);
  const reach = clamp(Math.round(Math.max(-quantile(0), quantile(1))), 1, 3);
  return {
    ...logScale(-reach, reach),
    reach: 10 ** reach,
    isRatio: true,
    colours: () => RAMPS[document.documentElement.classList.contains("dark") ? "dark" : "light"],
    ticks: () =>
      [-1, 0, 1].map((side) => ({ place: (side + 1) / 2, label: factor(10 ** (side * reach)) })),
  };
}

// A scale of two runs' ratio is even in the ratio up to about the first figure, and ever coarser
// beyond it. So the second shows however far the scale reaches.
const FINE = 0.03;
const NOTABLE = 1.1;

/** Places the ratios from 1 over `reach` to `reach`, with 1 in the middle. */
function stretchedPlace(reach) {
  const stretch = (ratio) => Math.asinh(Math.log(ratio) / FINE);
  return (ratio) => clamp((1 + stretch(ratio) / stretch(reach)) / 2, 0, 1);
}

/** For a heat map of one run over another. */
export function runRatioScale(arrays) {
  const { reach, ...scale } = ratioScale(arrays);
  const place = stretchedPlace(reach);
  const marked = [1 / reach, 1 / NOTABLE, 1, NOTABLE, reach];
  const ticks = () => marked.map((ratio) => ({ place: place(ratio), label: factor(ratio) }));
  return { ...scale, place, ticks };
}

/** For lines of one run over another. They share it with `guides` at 1 and at 10% either way. */
export function ratioLineScale(values) {
  const reach = values.reduce((most, value) => Math.max(most, value, 1 / value), NOTABLE);
  const place = stretchedPlace(reach);
  const ends = [1 / reach, reach].map((ratio) => ({ place: place(ratio), label: factor(ratio) }));
  return { place, ends, guides: [1 / NOTABLE, 1, NOTABLE] };
}

/** For a line: from its least value to its greatest, on a log scale if they are `spread` apart. */
export function fittedScale(values, spread, format = number) {
  const least = (some) => some.reduce((a, b) => Math.min(a, b), Infinity);
  const high = values.reduce((a, b) => Math.max(a, b), -Infinity);
  const positive = least(values.filter((value) => value > 0));
  const log = least(values) >= 0 && high > positive * spread;
  const low = log ? positive : least(values);
  const ends = low < high ? [low, high] : values.slice(0, 1);
  const place = log
    ? logScale(Math.log10(low), Math.log10(high)).place
    : (value) => (low < high ? (value - low) / (high - low) : 0.5);
  return { place, ends: ends.map((value) => ({ place: place(value), label: format(value) })) };
}

/** Whole decades, in which a few far outliers take the end colours and leave the rest legible. */
export function colourScale(arrays) {
  const { quantile } = decades(arrays);
  const low = Math.max(quantile(0), quantile(0.02) - 1);
  const high = Math.min(quantile(1), quantile(0.98) + 3);
  return {
    ...wholeDecades(low, high),
    below: quantile(0) < Math.floor(low),
    above: quantile(1) > Math.ceil(high),
  };
}

function wholeDecades(low, high) {
  return logScale(Math.floor(low), Math.max(Math.ceil(high), Math.floor(low) + 1));
}

// Counts by tenths of a decade, which is much quicker than sorting a whole heat map.
function decades(arrays) {
  const OFFSET = 3300;
  const counts = new Uint32Array(2 * OFFSET);
  let total = 0;
  for (const array of arrays) {
    for (const value of array) {
      if (value > 0 && value < Infinity) {
        counts[Math.floor(Math.log10(value) * 10) + OFFSET]++;
        total++;
      }
    }
  }
  return {
    quantile(share) {
      let left = Math.max(1, Math.ceil(share * total));
      const at = counts.findIndex((count) => {
        left -= count;
        return left <= 0;
      });
      return total ? (at - OFFSET + 0.5) / 10 : 0;
    },
  };
}
