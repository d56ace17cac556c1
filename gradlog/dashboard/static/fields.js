// The parts of a view that its address holds, and how each is written.

const text = { read: String, write: String };
const integer = {
  read: (value) => (/^-?\d+$/.test(value) ? Number(value) : undefined),
  write: String,
};
const list = {
  read: (value) => value.split("\n").filter(Boolean),
  write: (values) => values.join("\n"),
};

/** The change of a view that undoes any zoom. */
export const ALL_STEPS = { from: undefined, to: undefined };

/** Closing the layer view leaves its layer picked. */
export const showsLayer = ({ layer, closed }) => layer !== undefined && !closed;

export const FIELDS = {
  histograms: list,
  join: integer,
  table: text,
  sort: text,
  runs: text,
  run: text,
  versus: text,
  metric: text,
  filter: text,
  layer: text,
  closed: integer,
  fold: text,
  step: integer,
  model: text,
  from: integer,
  to: integer,
  toggled: list,
  scalars: list,
  ratio: text,
  panel: text,
  limits: text,
};
