// Turns names in model order into the heat map's rows: tensors, and groups that fold.

const SMALLEST_GROUP = 3; // a weight and its bias are not worth a heading
const ROWS_AT_FIRST = 40;

/** One order for the names of several runs: a name that is new follows its predecessor. */
export function mergeNames([first = [], ...others]) {
  return others.reduce((merged, names) => {
    const following = new Map([null].concat(merged).map((name) => [name, []]));
    let anchor = null;
    for (const name of names) {
      if (following.has(name)) anchor = name;
      else following.get(anchor).push(name);
    }
    return [...following].flat(2).slice(1);
  }, first);
}

/** The names that hold the filter's text, in any case. `*` stands for anything. */
export function filterNames(names, filter = "") {
  const pieces = filter.trim().toLowerCase().split("*");
  return names.filter((name) => {
    let at = 0;
    return pieces.every((piece) => {
      const found = name.toLowerCase().indexOf(piece, at);
      at = found + piece.length;
      return found >= 0;
    });
  });
}

function branches(names, start) {
  const stretches = [];
  for (const name of names) {
    const length = name.slice(start).search(/[./]/);
    const prefix = length < 0 ? null : name.slice(0, start + length + 1);
    if (prefix && prefix === stretches.at(-1)?.prefix) stretches.at(-1).members.push(name);
    else stretches.push({ prefix, members: [name] });
  }
  return stretches.flatMap(({ prefix, members }) => {
    if (members.length < SMALLEST_GROUP) return members.map((name) => ({ name, members: [name] }));
    const children = branches(members, prefix.length);
    return children.length === 1 ? children : [{ name: prefix.slice(0, -1), members, children }];
  });
}

/** Opens groups level by level while the rows fit a screen, and any that hides half the model. */
function openAtFirst(tree, total) {
  const open = new Set();
  let level = tree;
  let rows = tree.length;
  while (level.length) {
    const added = (groups) => groups.reduce((sum, group) => sum + group.children.length, 0);
    let groups = level.filter((node) => node.children);
    if (rows + added(groups) > ROWS_AT_FIRST) {
      groups = groups.filter((group) => group.members.length > total / 2);
    }
    for (const group of groups) open.add(group);
    rows += added(groups);
    level = groups.flatMap((group) => group.children);
  }
  return open;
}

/**
 * The rows, top to bottom. `fold` is "all", "none" or undefined for what fits; `toggled` lists
 * the groups that the user has flipped since.
 */
export function buildRows(names, { fold, toggled = [] }) {
  let tree = branches(names, 0);
  let shared = 0;
  // A group of everything needs no row, unless folding it is the way to see the model at once.
  if (tree.length === 1 && tree[0].children?.length <= ROWS_AT_FIRST)
    [shared, tree] = [tree[0].name.length + 1, tree[0].children];
  const atFirst = openAtFirst(tree, names.length);
  const walk = (nodes, depth, inherited) =>
    nodes.flatMap((node) => {
      const row = { name: node.name, members: node.members, depth, inherited };
      if (!node.children) return [row];
      const open = (fold ? fold === "none" : atFirst.has(node)) !== toggled.includes(node.name);
      const inside = open ? walk(node.children, depth + 1, node.name.length + 1) : [];
      return [{ ...row, group: true, open }, ...inside];
    });
  return walk(tree, 0, shared);
}

export function toggle(toggled = [], name) {
  return toggled.includes(name) ? toggled.filter((other) => other !== name) : [...toggled, name];
}

/** `toggled`, changed so that the named tensor has a row of its own. */
export function reveal(names, { fold, toggled }, name) {
  const hiding = buildRows(names, { fold, toggled }).find(
    (row) => row.group && !row.open && row.members.includes(name),
  );
  if (!hiding) return toggled;
  return reveal(names, { fold, toggled: toggle(toggled, hiding.name) }, name);
}

const LOWEST = 15;
const HEADING = 22;
const TALLEST = 40;
const THINNEST = 0.1;

/** Gives each row a `top`, a `height` and the `band` of it to paint, filling `room` if they fit. */
export function placeRows(rows, room) {
  const height = (row, unit) =>
    row.open
      ? HEADING
      : Math.max(row.group ? HEADING : LOWEST, Math.floor(row.members.length * unit));
  const total = (unit) => rows.reduce((sum, row) => sum + height(row, unit), 0);
  let unit = TALLEST;
  while (unit > THINNEST && total(unit) > room) unit *= 0.98;
  let top = 0;
  for (const row of rows) {
    Object.assign(row, { top, height: height(row, unit) });
    row.band = row.group ? row.height - 1 : row.height; // a line over it could hide a tensor
    top += row.height;
  }
}
