// Values to places between 0 and 1, and places to colours.

import { percent, powerOfTen } from "./format.js";

// Viridis (public domain): even in lightness, and readable with any colour vision.
export const RAMP = [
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

export const COLOURS = Array.from({ length: 256 }, (_, level) => {
  const along = (level / 255) * (RAMP.length - 1);
  const stop = Math.min(Math.floor(along), RAMP.length - 2);
  return RAMP[stop].map((from, i) =>
    Math.round(from + (RAMP[stop + 1][i] - from) * (along - stop)),
  );
});

export const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

/** A log scale from 10**low to 10**high. */
export function logScale(low, high) {
  return {
    log: true,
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
  place: (share) => share,
  ticks: () => [0, 0.5, 1].map((place) => ({ place, label: percent(place) })),
};

/** The whole decades that hold every positive, finite value of the arrays. */
export function fullScale(arrays) {
  const { quantile } = decades(arrays);
  return wholeDecades(quantile(0), quantile(1));
}

/** As `fullScale`, but a few far outliers take the end colours and leave the rest legible. */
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
      return total ? (counts.findIndex((count) => (left -= count) <= 0) - OFFSET + 0.5) / 10 : 0;
    },
  };
}
