// Keeps the view in the URL's fragment, beside whatever TensorBoard keeps there.

import { FIELDS } from "./fields.js";

/**
 * Returns a function that says which act of the user's is under way. Each click or choice is one,
 * and so is a whole stretch of keys, typing and scrolling.
 */
function watchActs() {
  const STRETCH = {};
  let act = {};
  const listen = (type, next) => addEventListener(type, (event) => (act = next(event)), true);
  for (const type of ["keydown", "input", "wheel"]) listen(type, () => STRETCH);
  for (const type of ["pointerdown", "change"]) listen(type, () => ({}));
  // A click with no count was made with the keyboard.
  listen("click", ({ detail }) => (detail ? act : {}));
  return () => act;
}

/** `host` is the window whose address the user sees. Back undoes one act of the user's. */
export function addressOf(host) {
  const fragment = () => host.location.hash.slice(1);
  const currentAct = watchActs();
  let actWritten;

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
    write(view) {
      const next = new URL(url(view)).href;
      if (next === host.location.href) return;
      const method = currentAct() === actWritten ? "replaceState" : "pushState";
      host.history[method](host.history.state, "", next);
      actWritten = currentAct();
    },
    /** Writes what the user did not choose, which gives Back nothing to undo. */
    amend(view) {
      host.history.replaceState(host.history.state, "", url(view));
    },
    onChange(listener) {
      host.addEventListener("hashchange", () => {
        actWritten = undefined;
        listener();
      });
    },
  };
}

/** For a notebook's frame, which has no address. */
export const NO_ADDRESS = {
  url: () => "#",
  read: () => ({}),
  write() {},
  amend() {},
  onChange() {},
};
