// Why is this rollout slow?
import { $, bar, code, key, make, note, show, showIfAny, showRows, state } from "./dom.js";
import { ago, count, duration, joined, number, percent, rate, sentence, shortened, size } from "./format.js";
import { bindField, link, place } from "./place.js";

const SOURCES = { store: ["cache", "blue"], upstream: ["upstream", "orange"], peer: ["peers", "teal"], bucket: ["bucket", "purple"] };

// For each pace: who sets it, and what helps.
const PACES = {
  upstream: ["upstream", () => ["Layers go out as fast as they arrive. To fetch an image before its rollout, run ",
    code("stowage warm IMAGE"), ". If the upstream limits each connection, raise its ", code("connections"), "."]],
  peer: ["peer", () => ["Layers go out as fast as they arrive from other members, and the first member in line waits for the upstream. " +
    "To fetch an image before its rollout, run ", code("stowage warm IMAGE"), "."]],
  bucket: ["bucket", () => ["Layers go out as fast as they arrive from S3. The next pull is served from this server's disk."]],
  queue: ["queue", () => ["Downloads wait for a free connection to their upstream. Raise ", code("limits.upstream_connections"),
    " if the link has room."]],
  disk: ["disk", () => ["This server's disk is slower than its network. Move ", code("data_dir"), " to a faster volume."]],
  client: ["client", () => ["The bytes are ready, and nodes take them slowly. Look at their network, and at the disk and CPU that unpack the layers."]],
};

const NODE_REASONS = {
  starting: "Its agent is starting.",
  no_settings: "Its agent has not fetched the settings yet.",
  cache_down: "It cannot reach the cache, or does not trust its certificate.",
  files_wrong: "Its runtime's files cannot be written, or another setting overrides them.",
  restart_needed: "Its runtime needs a restart to read the settings.",
  restart_waiting: "Its runtime waits for its turn to restart.",
  restarting: "Its runtime is restarting.",
  restart_failed: "Its runtime failed to restart.",
  runtime_down: "Its runtime is not running.",
};

// The server says "upstream" for a wait on any source.
function paceOf({ pace, source, sources }) {
  if (pace !== "upstream") return pace;
  return source ?? ["upstream", "peer", "bucket"].reduce((a, b) => sources[b] > sources[a] ? b : a);
}

const paceName = (item) => PACES[paceOf(item)]?.[0] ?? item.pace;

// What most of the running pulls wait for, or else most of the downloads, and how many do.
function commonPace({ pulls, downloads }) {
  const running = pulls.filter((pull) => pull.state === "running" && pull.pace);
  const paces = (running.length ? running : downloads).map(paceOf);
  const votes = (pace) => paces.filter((other) => other === pace).length;
  const [pace] = Object.keys(PACES).filter(votes).sort((a, b) => votes(b) - votes(a));

  return { pace, share: `${number(votes(pace))} of ${count(paces.length, running.length ? "pull" : "download")}` };
}

export function answer(status) {
  const { pace, share } = commonPace(status), running = status.pulls.filter((pull) => pull.state === "running").length;

  if (pace) return { text: `The ${PACES[pace][0]}`, note: `sets the pace of ${share}` };
  if (running) return { text: "Nothing waits", note: `${count(running, "pull is", "pulls are")} running` };
  return { text: "Nothing is running", note: `${status.pull_count ? count(status.pull_count, "pull") : "No pull"} in the last hour` };
}

const usedSources = (sources) => Object.keys(SOURCES).filter((name) => sources[name]);
const sourceBar = (whole, sources) => bar(whole, ...usedSources(sources).map((name) => [sources[name], SOURCES[name][1]]));
const sourceKeys = (sources, describe) => usedSources(sources).map((name) => key(`${describe(sources[name])} ${SOURCES[name][0]}`, SOURCES[name][1]));

function rolloutItem(rollout) {
  const { image, started, nodes, running, done, failed, bytes, size: whole, sources, pace, slowest } = rollout;

  return make("li",
    make("div.title", make("a.name", { href: link({ pulls: image }) }, shortened(image)),
      make("span.row", failed > 0 && state(`${number(failed)} failed`, "bad"),
        state(`${number(done)} of ${count(nodes, "node")} done`, running ? "blue" : failed ? "" : "good"))),
    sourceBar(whole, sources),
    make("div.title.note", make("span.row", ...sourceKeys(sources, (part) => `${size(part)} from`)),
      make("span", joined(running && `${size(bytes)} of ${size(whole)}`, `began ${ago(started)}`,
        pace && `paced by the ${paceName(rollout)}`, slowest && `slowest: ${slowest}`))));
}

function downloadRow(download) {
  const { repository, digest, size: whole, arrived, clients, seconds_left, source, source_name } = download;

  return [
    [make("div.name", repository), note(shortened(digest))],
    [bar(whole, [arrived, SOURCES[source]?.[1]]), note(size(arrived), whole !== null && ` of ${size(whole)}`)],
    rate(download.rate), seconds_left === null ? "–" : duration(Math.ceil(seconds_left)), number(clients),
    source === "upstream" ? source_name ?? source : joined(source, source_name), paceName(download),
  ];
}

function pullRow(pull, failures) {
  const { node, image, started, seconds, layers, bytes, size: whole, sources } = pull;
  const isRunning = pull.state === "running";
  const failure = pull.state === "failed" && failures.find((other) => other.image === image);

  return [
    [make("div.name", shortened(image)), note(joined(ago(started), layers && count(layers, "blob"),
      !layers && pull.state === "done" && "manifest only", failure && sentence(failure.cause)))],
    node,
    state(pull.state, { running: "blue", done: "good", failed: "bad" }[pull.state]),
    isRunning ? `${size(bytes)} of ${size(whole)}` : size(bytes),
    [seconds < 10 ? `${seconds.toFixed(1)}\u00a0s` : duration(seconds), bytes > 0 && make("span.note.below", ` ${rate(pull.rate)}`)],
    bytes > 0 && [sourceBar(isRunning ? whole : bytes, sources), make("span.row.note", ...sourceKeys(sources, (part) => percent(part / bytes)))],
    paceName(pull),
  ];
}

function nodeItem({ name, runtime, state: nodeState, reason, detail, time }) {
  const isSilent = nodeState === "silent";

  return make("li",
    make("div.title", make("span.name", name),
      make("span.row", note(joined(runtime, `reported ${ago(time)}`)), state(isSilent ? "silent" : "bypasses the cache", "warn"))),
    make("p", isSilent ? "Its agent has stopped reporting." : NODE_REASONS[reason] ?? reason),
    detail && make("p.note", sentence(detail)));
}

function memberItem({ address, state: memberState, problem, version, downloads, failing_upstreams }) {
  const [label, hue] = { self: ["this server", "good"], up: ["up", "good"], down: ["down", "bad"] }[memberState] ?? ["not asked yet"];

  return make("li",
    make("div.title", make("span.name", address), state(label, hue)),
    make("p.note", joined(version, downloads && count(downloads, "download"))),
    failing_upstreams > 0 && state(`${count(failing_upstreams, "upstream fails", "upstreams fail")} there`, "bad"),
    problem && make("p.note", sentence(problem)));
}

function showSection(id, items, isShown = items.length) {
  show(id, ...items);
  $(id).closest("section").hidden = !isShown;
}

function showDownloads({ downloads, download_totals: totals, peers }) {
  showRows("downloads", downloads.map(downloadRow));
  show("downloads-title", peers ? "Downloads of this member" : "Downloads");
  show("downloads-note", !downloads.length ? "Nothing is being fetched." :
    joined(count(totals.count, "download"), rate(totals.rate), `${count(totals.clients, "client")} waiting`,
      totals.count > downloads.length && `the oldest ${number(downloads.length)} are listed`));
}

function showPulls({ pulls, pull_count, failures }) {
  const words = place("pulls").toLowerCase().split(/\s+/);
  const found = pulls.filter(({ node, image }) => words.every((word) => `${node} ${image}`.toLowerCase().includes(word)));

  showRows("pulls", found.map((pull) => pullRow(pull, failures)));
  show("pulls-note", !pulls.length ? "No node has pulled in the last hour." :
    `${found.length < pull_count ? `${number(found.length)} of ` : ""}${count(pull_count, "pull")} in the last hour.` +
    (pull_count > pulls.length ? ` Only the latest ${pulls.length} can be listed.` : ""));
}

function showMembers(peers) {
  showSection("members", peers?.members?.map(memberItem) ?? [], peers);
  if (!peers) return;
  show("members-note", joined(count(peers.count, "member"), peers.down && `${number(peers.down)} down`,
    `${size(peers.received)} received`, `${size(peers.sent)} sent`, !peers.members && "only admins see their addresses"));
}

function showAll(status) {
  const { pace } = commonPace(status);

  showIfAny("advice", ...pace ? [make("strong", `The ${PACES[pace][0]} sets the pace. `), ...PACES[pace][1]()] : []);
  showSection("nodes", status.nodes.problems.map(nodeItem));
  showSection("rollouts", status.rollouts.map(rolloutItem));
  showDownloads(status);
  showPulls(status);
  showMembers(status.peers);
}

export { showAll as show };

bindField($("pull-filter"), "pulls");
