// Keeps the view in the URL's fragment, beside whatever TensorBoard keeps there.

const text = { read: String, write: String };
const integer = {
  read: (value) => (/^-?\d+$/.test(value) ? Number(value) : undefined),
  write: String,
};
const list = {
  read: (value) => value.split("\n").filter(Boolean),
  write: (values) => values.join("\n"),
};

const FIELDS = {
  run: text,
  versus: text,
  metric: text,
  filter: text,
  layer: text,
  fold: text,
  step: integer,
  from: integer,
  to: integer,
  toggled: list,
};

/** `host` is the window whose address the user sees. */
export function addressOf(host) {
  const fragment = () => host.location.hash.slice(1);

  function url(view) {
    const foreign = fragment()
      .split("&")
      .filter((part) => part && !Object.hasOwn(FIELDS, part.split("=")[0]));
    const own = Object.entries(FIELDS)
      .filter(([key]) => view[key] !== undefined)
      .map(([key, { write }]) => `${key}=${encodeURIComponent(write(view[key]).toWellFormed())}`);
    return `${host.location.href.split("#")[0]}#${[...foreign, ...own].join("&")}`;
  }

  return {
    url,
    read() {
      const given = new URLSearchParams(fragment());
      return Object.fromEntries(
        Object.entries(FIELDS)
          .filter(([key]) => given.has(key))
          .map(([key, { read }]) => [key, read(given.get(key))]),
      );
    },
    write: (view) => host.history.replaceState(host.history.state, "", url(view)),
    onChange: (listener) => host.addEventListener("hashchange", listener),
  };
}

/** For a notebook's frame, which has no address. */
export const NO_ADDRESS = { url: () => "#", read: () => ({}), write() {}, onChange() {} };
