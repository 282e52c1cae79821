// Requests to the HTTP API, which lies beside the page wherever that is mounted.

const KEY = `annalis.token ${location.pathname}`;

export const token = {
  get: () => sessionStorage.getItem(KEY),
  set: (value) => (value ? sessionStorage.setItem(KEY, value) : sessionStorage.removeItem(KEY)),
};

/** What `/v1/me` said. */
export const me = {};
export const may = (...roles) => ["admin", ...roles].some((role) => me.roles.includes(role));

/** It tells of `reached`, `lost` and `refused`. */
export const connection = new EventTarget();

/** A template tag for paths with ids in them. */
export const path = (parts, ...ids) => String.raw(parts, ...ids.map(encodeURIComponent));

export function queryOf(params) {
  const pairs = Object.entries(params).flatMap(([name, value]) => [value].flat().map((each) => [name, each]));
  const query = new URLSearchParams(pairs.filter(([, value]) => value != null && value !== "")).toString();
  return query && `?${query}`;
}

export async function request(route, query = {}, { headers, ...options } = {}) {
  const bearer = token.get() && { Authorization: `Bearer ${token.get()}` };
  let response;
  try {
    response = await fetch(`v1/${route}${queryOf(query)}`, { ...options, headers: { ...bearer, ...headers } });
  } catch (error) {
    if (options.signal?.aborted) throw error;
    connection.dispatchEvent(new Event("lost"));
    throw new Error("The server does not answer.");
  }
  const { ok, status } = response;
  connection.dispatchEvent(new Event(status === 401 ? "refused" : status > 501 ? "lost" : "reached"));
  if (ok) return response;
  const problem = await response.json().catch(() => ({}));
  throw Object.assign(new Error(problem.detail ?? `The server answered with status ${status}.`), { status });
}

export const get = async (route, query, signal) => (await request(route, query, { signal })).json();
export const getExactly = async (route, query, signal) => parseExactly(await (await request(route, query, { signal })).text());

export async function post(route, query, body = {}, headers = {}) {
  const options = { method: "POST", body: JSON.stringify(body), headers: { "Content-Type": "application/json", ...headers } };
  return (await request(route, query, options)).json();
}

export const freshKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

/** A number that JavaScript would change keeps its digits, and `JSON.stringify` writes them back. */
export function parseExactly(text) {
  return JSON.parse(text, (_, value, context) => {
    if (typeof value !== "number") return value;
    if (JSON.rawJSON) return String(value) === context.source ? value : JSON.rawJSON(context.source);
    if (Math.abs(value) <= Number.MAX_SAFE_INTEGER) return value;
    throw new Error("This browser would round a number in this JSON. Use a newer one.");
  });
}
