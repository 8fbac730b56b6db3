// The status page: polls the server's status, and shows the view that the address names. Each view
// in status/ answers one question.
import * as disk from "./status/disk.js";
import { $, fill, show, showIfAny } from "./status/dom.js";
import { clockTime, count, duration, secondsSince, setServerTime } from "./status/format.js";
import * as health from "./status/health.js";
import * as image from "./status/image.js";
import { link, onMove, place } from "./status/place.js";
import * as rollout from "./status/rollout.js";
import { load, poller } from "./status/server.js";
import * as session from "./status/session.js";
import * as setup from "./status/setup.js";

const STALE_AFTER = 5000;

// A view has answer(status), which returns the words for its link, and may have show(status),
// enter(), which is also called when the address changes within it, and leave().
const views = { health, rollout, disk, setup };

let status = null, received = 0, asked = 0, failure = null;
let home = "health", current = null;

const wantedView = () => Object.hasOwn(views, place("view")) ? place("view") : home;

function showAnswer(name, { text, note, hue = "" }) {
  const [, strong, small] = $(`ask-${name}`).children;
  strong.className = hue;
  fill(strong, [text]);
  fill(small, [note]);
  if (name === "health") document.title = hue === "bad" || hue === "warn" ? `${note} - Stowage` : "Stowage";
}

function showStatus() {
  show("about", `${status.version} · running for ${duration(secondsSince(status.started))} · ${count(status.connections, "connection")}`);
  for (const [name, view] of Object.entries(views)) showAnswer(name, view.answer(status));
  views[current].show?.(status);
}

function showView() {
  if (!status) return;
  if (current !== wantedView()) views[current]?.leave?.();
  current = wantedView();
  for (const name in views) {
    $(name).hidden = name !== current;
    $(`ask-${name}`).href = link({ view: name, image: "" });
    $(`ask-${name}`).ariaCurrent = name === current ? "page" : null;
  }
  views[current].enter?.();
  image.follow();
  showStatus();
  showAge();
}

// A server that hangs refuses nothing, so a late answer counts as well as a failed request.
function showAge() {
  const problem = failure ?? (asked && Date.now() - asked > STALE_AFTER ? "The server does not answer." : null);
  const age = Date.now() - received, ageText = duration(age / 1000);

  if (session.isLocked()) return showLink("signed out");
  if (problem) {
    showLink("not live", "bad", `${problem} ${status ? `The figures are from ${clockTime(received)}, ${ageText} ago. ` : ""}The page keeps trying.`);
    return showAnswer("health", { text: "Unknown", note: "No status from the server", hue: "bad" });
  }
  if (!status) return showLink("connecting");
  if (age > STALE_AFTER) return showLink(`${ageText} old`); // the tab was hidden, or the server is slow
  showLink("live", "good");
}

function showLink(text, hue = "", warning = "") {
  show("link", text);
  $("link").className = `state ${hue}`;
  showIfAny("stale", warning);
  document.body.classList.toggle("stale", Boolean(warning));
}

async function isUnused({ bytes, downloads, failures }) {
  if (Object.values(bytes).some(Boolean) || downloads.length || failures.length) return false;
  return load("api/v1/images", { limit: 1 }).then(({ images }) => !images.length, () => false);
}

const statusPoller = poller({
  interval: 1000,
  rest: 3,
  async load() {
    asked = Date.now();
    if (!status) await session.identify();
    const reply = await load("api/v1/status");
    if (!status) home = await isUnused(reply) ? "setup" : "health";
    return reply;
  },
  show(reply) {
    const isFirst = !status;
    [status, received, asked, failure] = [reply, Date.now(), 0, null];
    setServerTime(status.now);
    health.record(status);
    if (isFirst) {
      session.reveal();
      showView();
    }
    showStatus();
    showAge();
  },
  fail(error) {
    failure = error.message;
    showAge();
  },
});

function start() {
  views[current]?.leave?.();
  [status, failure, current] = [null, null, null];
  statusPoller.start();
}

onMove(showView);
session.onSignIn(start);
setInterval(showAge, 1000);
start();
