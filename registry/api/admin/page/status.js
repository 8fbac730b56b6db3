// Whatever comes from the server reaches the page as text; its policy forbids anything else.
"use strict";

const STATUS_INTERVAL = 1000, IMAGES_INTERVAL = 30000, PATIENCE = 20000;
const PLOT_SPAN = 60000;
const RATE_SPAN = 5000; // a reply is counted as it ends, so one second alone is spiky
const MAX_ROWS = 200, MAX_IMAGES = 50000;

const $ = (id) => document.getElementById(id);
const sleep = (ms) => new Promise((wake) => setTimeout(wake, ms));

let samples = [], images = [], hasMoreImages = false, started = null, clockOffset = 0, downloadCount = 0;

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

// Leaves what has not changed alone, so that it can be selected and copied.
function fill(id, children) {
  const old = $(id).children;
  if (old.length !== children.length) $(id).replaceChildren(...children);
  else children.forEach((child, i) => child.isEqualNode(old[i]) || old[i].replaceWith(child));
}

function show(id, text) {
  if ($(id).textContent !== text) $(id).textContent = text;
}

function size(bytes) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), units.length - 1);
  const value = bytes / 1024 ** power;
  return `${value.toFixed(power && value < 100 ? 1 : 0)}\u00a0${units[power]}`;
}

const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
const percent = (part, whole) => `${whole ? Math.min(100, 100 * part / whole) : 0}%`;

function since(timestamp) {
  const minutes = Math.floor((Date.now() + clockOffset - Date.parse(timestamp)) / 60000);
  if (minutes < 1) return "under a minute";
  if (minutes < 120) return `${minutes} min`;
  return minutes < 2880 ? `${Math.floor(minutes / 60)} h` : `${Math.floor(minutes / 1440)} days`;
}

function ago(timestamp) {
  if (!timestamp) return "never";
  return since(timestamp) === "under a minute" ? "just now" : `${since(timestamp)} ago`;
}

function showFigures({ version, connections, bytes, blobs, disk }) {
  const requests = blobs.hits + blobs.misses, kept = Math.max(0, disk.used - disk.evictable);

  show("about", `${version} · running for ${since(started)} · ${count(connections, "connection")}`);
  show("saved", size(Math.max(0, bytes.served_upstream - bytes.fetched)));
  show("saved-note", `${size(bytes.served_upstream)} served, ${size(bytes.fetched)} fetched`);
  show("hits", requests ? `${Math.floor(100 * blobs.hits / requests)}%` : "–");
  show("hits-note", `${blobs.hits.toLocaleString("en")} of ${count(requests, "request")}`);
  show("disk", size(disk.used));
  show("disk-limit", `of ${size(disk.limit)}`);
  show("disk-kept-note", `${size(kept)} pushed, pinned or in use`);
  show("disk-cached-note", `${size(disk.evictable)} evictable`);
  $("disk-kept").style.width = percent(kept, disk.limit);
  $("disk-cached").style.width = percent(disk.evictable, disk.limit);
}

function rates(series) {
  return samples.slice(1).map((sample, i) => {
    const base = samples.find((other, j) => j === i || sample.time - other.time <= RATE_SPAN);
    return [sample.time, 1000 * (sample[series] - base[series]) / (sample.time - base.time)];
  });
}

function showPlot({ bytes }) {
  const now = performance.now();
  samples = samples.filter(({ time }) => time < now && now - time <= PLOT_SPAN);
  samples.push({ time: now, served: bytes.served_upstream + bytes.served_local, fetched: bytes.fetched });

  const lines = { served: rates("served"), fetched: rates("fetched") };
  const peak = Math.max(2 ** 20, ...[...lines.served, ...lines.fetched].map(([, rate]) => rate));
  const top = 2 ** Math.ceil(Math.log2(peak));
  const x = (time) => (600 - 600 * (now - time) / PLOT_SPAN).toFixed(1);

  show("plot-top", `${size(top)}/s`);
  for (const [series, label] of [["served", "to clients"], ["fetched", "from upstreams"]]) {
    const line = lines[series];
    const path = line.map(([time, rate]) => `${x(time)} ${(100 - 100 * rate / top).toFixed(1)}`).join("L");

    show(`rate-${series}`, `${size(line.at(-1)?.[1] ?? 0)}/s ${label}`);
    $(`line-${series}`).setAttribute("d", path && `M${path}`);
    $(`area-${series}`).setAttribute("d", path && `M${path}V100H${x(line[0][0])}Z`);
  }
}

function downloadItem({ repository, digest, size: total, arrived, clients }) {
  const done = make("i", "fetched");
  done.style.width = percent(arrived, total);
  return make("li", "",
    make("div", "title", make("span", "name", repository), make("span", "note", count(clients, "client"))),
    make("div", "bar", done),
    make("div", "title note", make("span", "", digest.slice(0, 19)),
      make("span", "", size(arrived) + (total === null ? "" : ` of ${size(total)}`))));
}

function upstreamItem(upstream) {
  const states = { up: "up", down: "down", limited: "rate limited", unused: "not used yet" };
  const isRefused = upstream.state === "login refused";
  const facts = [count(upstream.requests, "request")];
  if (upstream.failures) facts.push(`${upstream.failures.toLocaleString("en")} failed`);
  if (upstream.rate_limit_remaining !== null) facts.push(`${count(upstream.rate_limit_remaining, "pull")} left`);

  const item = make("li", "",
    make("div", "title", make("span", "name", upstream.name),
      make("span", `state ${isRefused ? "down" : upstream.state}`, states[upstream.state] ?? upstream.state)),
    make("p", "note", facts.join(" · ")));
  if (upstream.last_error_time) {
    const text = upstream.last_error ? `: ${upstream.last_error.replace(`upstream ${upstream.name}: `, "")}` : ".";
    item.append(make("p", "note error", `Last error ${ago(upstream.last_error_time)}${text}`));
  }
  return item;
}

function imageRow(image) {
  const state = image.complete ? "complete" : "partial";
  const platforms = [...image.platforms, ...image.partial_platforms.map((name) => `${name} (partial)`)];
  const name = make("td", "name", image.image.replace(/(@\w+:\w{12})\w+$/, "$1…"));
  const states = make("td", "", make("span", `state ${state}`, state));

  name.title = image.digest;
  if (image.pinned) states.append(make("span", "state kept", "pinned"));
  if (!image.upstream) states.append(make("span", "state kept", "pushed"));
  return make("tr", "", name, make("td", "note platforms", platforms.join(", ")),
    make("td", "number", size(image.size)), make("td", "note age", ago(image.last_used)), states);
}

function showImages() {
  const words = $("search").value.toLowerCase().split(/\s+/);
  const has = (image, word) => image.image.toLowerCase().includes(word) ||
    (word.length >= 6 && image.digest.includes(word));
  const found = images.filter((image) => words.every((word) => has(image, word)));
  const shown = found.slice(0, MAX_ROWS);

  fill("images", shown.map(imageRow));
  show("images-note", images.length
    ? `${shown.length} of ${count(images.length, "image")}, latest use first.` +
      (hasMoreImages ? " There are more: stowage ls lists all." : "")
    : "No image yet. Pull one through this server, or run stowage warm.");
}

function showSetup() {
  show("setup", `sudo stowage node-config ${$("runtime").value} --write / --server ${location.origin}`);
}

function showLink(problem) {
  document.body.classList.toggle("offline", Boolean(problem));
  $("link").className = `state ${problem ? "down" : "up"}`;
  show("link", problem ?? "live");
}

async function load(path) {
  // fetch refuses a relative address on a page that was opened as user:password@host.
  const url = new URL(path, location.origin + location.pathname);
  const reply = await fetch(url, { signal: AbortSignal.timeout(PATIENCE) });
  if (!reply.ok) throw new Error(`the server answers ${reply.status}`, { cause: reply });
  return reply.json();
}

async function refreshStatus() {
  const status = await load("api/v1/status");

  if (status.started !== started) samples = []; // the counters began again
  started = status.started;
  clockOffset = Date.parse(status.now) - Date.now();
  showFigures(status);
  showPlot(status);
  if (status.downloads.length < downloadCount && images.length < MAX_ROWS) refreshImages().catch(() => {});
  downloadCount = status.downloads.length;
  fill("downloads", status.downloads.map(downloadItem));
  fill("upstreams", status.upstreams.map(upstreamItem));
  showLink(null);
}

async function refreshImages() {
  const all = [];
  let next = null;

  do {
    const page = await load(`api/v1/images${next ? `?after=${encodeURIComponent(next)}` : ""}`);
    all.push(...page.images);
    next = page.next;
  } while (next && all.length < MAX_IMAGES);
  images = all.sort((a, b) => (b.last_used ?? "").localeCompare(a.last_used ?? ""));
  hasMoreImages = Boolean(next);
  showImages();
}

// Rests ten times as long as the work took, so that an open page is never much of a load.
async function repeat(refresh, interval) {
  for (;;) {
    const began = performance.now();
    await refresh().catch((error) => showLink(error.cause ? error.message : "no connection"));
    await sleep(Math.max(interval, Math.min(10 * (performance.now() - began), 10 * interval)));
    while (document.hidden) await sleep(STATUS_INTERVAL);
  }
}

$("search").addEventListener("input", showImages);
$("runtime").addEventListener("change", showSetup);
showSetup();
repeat(refreshStatus, STATUS_INTERVAL);
repeat(refreshImages, IMAGES_INTERVAL);
