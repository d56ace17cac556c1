// Where the data comes from: TensorBoard, or the page itself. Both answer `get(route, query)`.

const ARRAYS = {
  float32: Float32Array,
  float64: Float64Array,
  uint8: Uint8Array,
  uint16: Uint16Array,
  uint32: Uint32Array,
};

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

/** `reading` says how to read the log, and goes with every query. */
export function serverSource(reading) {
  const REMEMBERED = 48;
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
      const fields = JSON.stringify({ ...query, ...reading });
      const url = fields === "{}" ? route : `${route}?query=${encodeURIComponent(fields)}`;
      if (!query) return request(url);
      const answer = answers.get(url) ?? request(url);
      answer.catch(() => answers.delete(url));
      answers.delete(url);
      answers.set(url, answer);
      if (answers.size > REMEMBERED) answers.delete(answers.keys().next().value);
      return answer;
    },
  };
}

async function unpack(base64) {
  const stream = new Blob([bytes(base64)]).stream().pipeThrough(new DecompressionStream("gzip"));
  return parse(await new Response(stream).text());
}

/** The page's views, a line for each part. A query gets the one with the most fields it matches. */
export async function embeddedSource(text) {
  const [first, ...packed] = text.split("\n");
  const log = await unpack(first);
  const unpacked = [];
  const size = ({ fields }) => Object.keys(fields).length;
  const matches = (fields, query) => Object.keys(fields).every((key) => fields[key] === query[key]);
  return {
    live: false,
    async get(route, query = {}) {
      const at = log.runs.indexOf(query.run);
      if (at < 0) return log.views[route] ?? null;
      unpacked[at] ??= unpack(packed[at]);
      const views = await unpacked[at];
      const fitting = views.filter((one) => one.route === route && matches(one.fields, query));
      return fitting.sort((a, b) => size(b) - size(a))[0]?.view ?? null;
    },
  };
}
