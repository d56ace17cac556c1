// Where the data comes from: TensorBoard, or the page itself. Both answer `get(route, query)`.

const ARRAYS = { float32: Float32Array, float64: Float64Array };

function bytes(base64) {
  const characters = atob(base64);
  const decoded = new Uint8Array(characters.length);
  for (let i = 0; i < decoded.length; i++) decoded[i] = characters.charCodeAt(i);
  return decoded;
}

/** The inverse of `to_json` in views.py. */
function parse(json) {
  return JSON.parse(json, (_, value) =>
    value?.dtype ? new ARRAYS[value.dtype](bytes(value.base64).buffer) : value,
  );
}

export function serverSource() {
  const REMEMBERED = 12;
  const answers = new Map();

  async function request(url) {
    const response = await fetch(url);
    if (!response.ok) throw new Error(await response.text());
    return parse(await response.text());
  }

  return {
    live: true,
    // A query names its run's revision, so an answer never goes stale.
    get(route, query) {
      if (!query) return request(route);
      const url = `${route}?query=${encodeURIComponent(JSON.stringify(query))}`;
      const answer = answers.get(url) ?? request(url);
      answer.catch(() => answers.delete(url));
      answers.delete(url);
      answers.set(url, answer);
      if (answers.size > REMEMBERED) answers.delete(answers.keys().next().value);
      return answer;
    },
  };
}

/** The page holds each view once, for all steps, under the key that page.py gives it. */
export async function embeddedSource(base64) {
  const stream = new Blob([bytes(base64)]).stream().pipeThrough(new DecompressionStream("gzip"));
  const views = new Map(
    parse(await new Response(stream).text()).map(([key, view]) => [JSON.stringify(key), view]),
  );
  return {
    live: false,
    get: async (route, { run, metric, kind, name } = {}) =>
      views.get(
        JSON.stringify([route, run, metric, kind, name].filter((part) => part !== undefined)),
      ) ?? null,
  };
}
