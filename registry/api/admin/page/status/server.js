// Requests to the server, and their repetition.
import { sentence } from "./format.js";

const PATIENCE = 60000, MAX_REST = 300000;

// An empty login replaces a password that the browser keeps. Telling fetch to omit credentials would
// also drop a proxy's cookie and a client certificate.
const EMPTY_LOGIN = `Basic ${btoa(":")}`;

// session.js keeps this up to date. While `isLocked`, nothing is polled.
export const login = { token: null, hidesKeptPassword: false, isLocked: false, onRefusal() {} };

// Resolves to the reply's JSON. An error has a message for people, and the reply's `status` if one came.
export async function request(path, { params = {}, token, body }) {
  // fetch refuses a relative address on a page that was opened as user:password@host.
  const url = new URL(path, location.origin + location.pathname);
  const authorization = token ? `Bearer ${token}` : login.hidesKeptPassword && !body && EMPTY_LOGIN;
  // With this header, a 401 does not open the browser's own login dialog.
  const headers = { "X-Requested-With": "fetch", ...authorization && { authorization } };

  url.search = new URLSearchParams(params);
  const reply = await fetch(url, { method: body ? "POST" : "GET", body, headers, signal: AbortSignal.timeout(PATIENCE) })
    .catch(() => { throw new Error("The server does not answer."); });
  const json = await reply.json().catch(() => null);

  if (reply.ok && json) return json;
  const message = json?.errors?.[0]?.message ?? `the server, or a proxy before it, answers ${reply.status} without data`;
  throw Object.assign(new Error(sentence(message)), { status: reply.status });
}

export async function load(path, params) {
  const { token } = login;
  try {
    return await request(path, { params, token });
  } catch (error) {
    if (error.status === 401 && token === login.token) login.onRefusal();
    throw error;
  }
}

const sleep = (ms) => new Promise((wake) => setTimeout(wake, ms));
const visibilityChange = () => new Promise((wake) => document.addEventListener("visibilitychange", wake, { once: true }));

// Calls `load`, and then `show` or `fail`, again and again while the tab is visible. It rests for
// `interval`, or `rest` times as long as a successful load took, so that an open page is never much
// work for the server. After start() or stop(), the reply to an earlier request is ignored.
export function poller({ load, show, fail, interval, rest }) {
  let run = 0;

  async function start() {
    const own = ++run;

    while (own === run && !login.isLocked) {
      const began = performance.now();
      const { reply, error } = await load().then((reply) => ({ reply }), (error) => ({ error }));
      const took = error ? 0 : performance.now() - began;

      if (own !== run) return;
      Promise.resolve().then(() => error ? fail(error) : show(reply)); // a bug there must not end the loop
      await sleep(Math.max(interval, Math.min(rest * took, MAX_REST)));
      while (document.hidden) await visibilityChange();
    }
  }
  return { start, stop: () => { run++; } };
}

// Settings that last as long as the tab. A browser that blocks cookies throws at any use of them.
export function remembered(name, value) {
  try {
    if (value !== undefined) sessionStorage.setItem(location.pathname + name, JSON.stringify(value));
    return JSON.parse(sessionStorage.getItem(location.pathname + name));
  } catch {
    return null;
  }
}
