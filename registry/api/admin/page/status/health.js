// Is it working?
import { make, note, show, state } from "./dom.js";
import { ago, clockTime, count, joined, number, percent, secondsSince, sentence, shortened, size } from "./format.js";
import { link } from "./place.js";
import { addSample, showPlot } from "./plot.js";

const RECENT_SECONDS = 300;

// For each state: its label, its colour, and the problem that it is.
const UPSTREAM_STATES = {
  "up": ["up", "good"],
  "unused": ["not used yet"],
  "down": ["down", "bad", (name) => `${name} is down`],
  "failing": ["pulls fail", "bad", (name) => `Pulls from ${name} fail`],
  "login refused": ["login refused", "bad", (name) => `${name} refuses the login`],
  "limited": ["rate limited", "warn", (name) => `${name} limits the rate of pulls`],
};

const stateOf = (upstream) => UPSTREAM_STATES[upstream.state] ?? [upstream.state, "warn"];
const errorOf = ({ name, last_error }) => last_error && sentence(last_error.replace(`upstream ${name}: `, ""));

// The worst come first. `view` is where to read more.
function problemsOf({ upstreams, failures, nodes, peers, disk }) {
  const problems = [];
  const recent = (kind) => failures.filter((failure) => failure.kind === kind && secondsSince(failure.time) < RECENT_SECONDS);
  const [own] = recent("server"), [theirs] = recent("upstream");

  for (const upstream of upstreams) {
    const [, hue, describe] = stateOf(upstream);
    if (describe) problems.push({ hue, text: describe(upstream.name), detail: errorOf(upstream) });
  }
  if (theirs && !problems.length)
    problems.push({ hue: "warn", text: `A pull failed at its upstream ${ago(theirs.time)}`, detail: sentence(theirs.cause) });
  if (own) problems.push({ hue: "bad", text: `A request failed on this server ${ago(own.time)}`, detail: sentence(own.cause) });
  if (peers?.down) problems.push({ hue: "warn", text: `${count(peers.down, "member is", "members are")} down`, view: "rollout" });
  if (nodes.bypassing)
    problems.push({ hue: "warn", text: `${count(nodes.bypassing, "node bypasses", "nodes bypass")} the cache`, view: "rollout" });
  if (nodes.silent)
    problems.push({ hue: "warn", text: `${count(nodes.silent, "node has", "nodes have")} stopped reporting`, view: "rollout" });
  if (disk.used - disk.evictable > 0.9 * disk.limit)
    problems.push({ hue: "warn", text: "The disk is nearly full of images that cannot be evicted", view: "disk" });
  return problems.sort((a, b) => (b.hue === "bad") - (a.hue === "bad"));
}

export function answer(status) {
  const [worst, ...others] = problemsOf(status);
  const up = status.upstreams.filter((upstream) => upstream.state === "up").length;

  if (worst) {
    return {
      text: worst.hue === "bad" ? "Not for every pull" : "Needs attention",
      note: worst.text + (others.length ? `, and ${others.length} more` : ""),
      hue: worst.hue,
    };
  }
  if (!up && !Object.values(status.bytes).some(Boolean)) return { text: "Ready", note: "Nothing was pulled since the start" };
  return { text: "Yes", note: up ? `${count(up, "upstream is", "upstreams are")} up` : "No upstream was needed yet", hue: "good" };
}

function problemItem({ hue, text, detail, view }) {
  return make(`li.notice.${hue}`, make("strong", `${text}. `), detail, view && make("a", { href: link({ view }) }, "Show"));
}

// The error of an upstream that has a problem now is at the top of the view.
function upstreamItem(upstream) {
  const [label, hue, problem] = stateOf(upstream), left = upstream.rate_limit_remaining;

  return make("li",
    make("div.title", make("span.name", upstream.name), state(label, hue)),
    make("p.note", joined(count(upstream.requests, "request"), upstream.failures && `${number(upstream.failures)} failed`,
      left !== null && `${count(left, "pull")} left`)),
    upstream.last_error_time && make("p.note", `Last error ${ago(upstream.last_error_time)}. `, !problem && errorOf(upstream)));
}

function failureItem({ time, image, node, count: times, cause, fix, kind }) {
  const [label, hue] = { upstream: ["upstream error", "bad"], server: ["server error", "bad"] }[kind] ?? ["client error"];

  return make("li",
    make("div.title", make("span.name", shortened(image)),
      make("span.row", note(joined(node, times > 1 && `${number(times)} times`, ago(time))), state(label, hue))),
    make("p", sentence(cause)),
    fix && make("p.note", `Fix: ${fix}.`));
}

function showSavings({ since, served, fetched, saved, hit_rate }) {
  const day = new Date(since).toLocaleDateString("en-GB", { dateStyle: "medium" });

  show("saved", size(saved));
  show("saved-note", `Clients got ${size(served)} of upstream images, and ${size(fetched)} was fetched.`);
  show("hit-rate", hit_rate === null ? "–" : percent(hit_rate));
  show("hit-rate-note", `The share of those bytes that needed no download, since ${secondsSince(since) < 43200 ? clockTime(since) : day}.`);
}

export const record = addSample;

function showAll(status) {
  show("problems", ...problemsOf(status).map(problemItem));
  showSavings(status.savings);
  showPlot();
  show("upstreams", ...status.upstreams.map(upstreamItem));
  show("failures", ...status.failures.map(failureItem));
}

export { showAll as show };
