// Asks for the log's index again and again, for as long as the log can change.

const POLL_MS = 2000;
const POLL_LOADING_MS = 100;

/**
 * Calls `onIndex(index, loading)` or `onError(error)` after each request. `loading` is the progress
 * of a read that is worth showing, or null. Returns a function that ends the watch.
 */
export function watchIndex(source, { onIndex, onError }) {
  let watching = true;
  let answered = false;
  let loading = null;

  async function poll() {
    try {
      if (!answered || (!document.hidden && innerWidth)) {
        const { loading: reading, ...index } = await source.get("index");
        if (!watching) return;
        answered = true;
        // After the first read, a slow search that finds nothing new is not worth showing.
        loading = reading?.first || reading?.done < reading?.total ? reading : null;
        await onIndex(index, loading);
      }
    } catch (error) {
      onError(error);
    }
    if (source.live) setTimeout(() => watching && poll(), loading ? POLL_LOADING_MS : POLL_MS);
  }

  poll();
  return () => (watching = false);
}
