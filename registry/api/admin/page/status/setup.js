// How do I point a node at it? The browser's own address is only one candidate: through a forwarded
// port or on loopback, it means nothing to a node.
import { $, code, make, show, showIfAny } from "./dom.js";
import { ago, count, shellWord, shortened } from "./format.js";
import { link, move, place } from "./place.js";
import { load, poller, remembered } from "./server.js";
import { isCertificate, isToken } from "./session.js";

let server = null; // api/v1/info and api/v1/setup together

// This is not kept in the page's address, or a link could put another's server into the command.
let typed = remembered("address");

export function answer({ nodes }) {
  if (!nodes.count) return { text: "Run one command", note: "containerd, Docker, k3s and others" };

  const using = nodes.count - nodes.bypassing - nodes.silent;
  return { text: `${using} of ${count(nodes.count, "node")}`, note: "use the cache, as their agents report", hue: using < nodes.count ? "warn" : "" };
}

const isLoopback = ({ hostname }) => /^((.+\.)?localhost|127(\.\d+){3}|0\.0\.0\.0|\[::1?\])$/.test(hostname);
const bareHost = ({ hostname }) => hostname.replace(/^\[|\]$/g, "");

function isCovered(url) {
  const host = bareHost(url);
  return server.certificate_names.some((name) => name === host || name === host.replace(/^[^.]+/, "*"));
}

// Without a proxy, the page's port also takes TLS, and its routes also answer without a path prefix.
function ownAddress() {
  if (isLoopback(location)) return null;
  if (server.proxied) return location.pathname === "/" ? location.origin : null;
  return location.protocol === "https:" ? location.origin : `https://${location.hostname}:${location.port || 80}`;
}

// What the operator has configured comes first. Next is the address that has brought this browser
// here, unless the certificate does not cover it.
function offers() {
  const own = ownAddress(), list = [...server.addresses];
  const isConfigured = ({ source }) => source.endsWith("_url");

  if (own && !list.some((offer) => offer.url === own && isConfigured(offer))) {
    const position = server.proxied || isCovered(new URL(own)) ? list.filter(isConfigured).length : list.length;
    list.splice(position, 0, { url: own, source: "this page" });
  }
  return list.filter((offer, i) => list.findIndex(({ url }) => url === offer.url) === i);
}

// Null unless the text is HOST:PORT, or a URL without a path or a login.
function parseAddress(text) {
  try {
    const url = new URL(text.includes("://") ? text : `https://${text}`);
    return /^https?:\/\/([\w.-]+|\[[\da-f:]+\])(:\d+)?\/$/.test(url.href) ? url : null;
  } catch {
    return null;
  }
}

const addressText = () => typed ?? offers()[0]?.url ?? "";

// node-config needs a login only to read the server's settings. It gets the kind that this page has.
const needsPassword = () => server.login_required && !isCertificate(server.user);
const needsCertificate = () => server.certificate_required || (server.login_required && isCertificate(server.user));

// The prompt keeps the password out of the shell's history and the list of processes.
function commandFor(runtime, url) {
  const origin = shellWord(url.origin);
  const trust = url.protocol === "http:" ? `--address ${origin}` : server.fingerprint && `--fingerprint ${server.fingerprint}`;
  const certificate = needsCertificate() ? "env STOWAGE_CLIENT_CERT=client.crt STOWAGE_CLIENT_KEY=client.key \\\n  " : "";
  const command = `${certificate}stowage node-config ${runtime} --write / --server ${origin}${trust ? ` \\\n  ${trust}` : ""}`;

  if (!needsPassword()) return `sudo ${command}`;

  const [user, prompt] = isToken(server.user) ? ["token", "Token"] : [server.user, "Password"];
  return `(export STOWAGE_USER=${shellWord(user)} STOWAGE_PASSWORD; printf '${prompt}: '; read -rs STOWAGE_PASSWORD; echo
sudo --preserve-env=STOWAGE_USER,STOWAGE_PASSWORD \\\n  ${command})`;
}

const notice = (hue, ...children) => make(`li.notice.${hue}`, ...children);

function askForAddress() {
  if (server.container === "kubernetes") {
    return notice("blue", "Enter an address that nodes reach without cluster DNS, such as the Service's cluster IP. With the Helm chart, set ",
      code("service.clusterIP"), " or ", code("nodeAddress"), ", and it appears here.");
  }
  return notice("blue", "Enter the address at which nodes reach this server. ",
    server.container ? "It runs in a container, so that is its host's address and the published port. " : "This page's own address is of no use to them. ",
    "To have it filled in, set ", code("node_url"), " in the server's config.");
}

function addressNotes(url) {
  const isTls = url.protocol === "https:", isProxy = server.proxied && url.host === location.host;
  const isKnown = isProxy || server.addresses.some((offer) => offer.source === "external_url" && offer.url === url.origin);

  return [
    isLoopback(url) && notice("warn", "This address works only on the server's own machine."),
    !url.port && !addressText().includes("://") && server.port !== 443 &&
      notice("warn", `Without a port, nodes use 443. This server listens on ${server.port}.`),
    isTls && !isKnown && !isCovered(url) && notice("warn", `The server's certificate does not cover ${bareHost(url)}. Unless a proxy ends TLS there, `,
      ...server.own_ca ? ["add it to ", code("tls.names"), " and restart the server."] : ["get a ", code("tls.cert"), " that does."]),
    !isTls && (server.tls_required && !isKnown
      ? notice("bad", "The server takes only TLS (", code("tls.required"), "), so leave out http://.")
      : notice("warn", "With http://, nodes pull without encryption.")),
  ];
}

function serverNotes(runtime) {
  return [
    server.loopback_only && !server.proxied && !server.addresses.length &&
      notice("warn", "The server listens only on loopback. Change ", code("listen"), " to let other machines in."),
    runtime === "docker" && server.default_upstream !== "docker.io" &&
      notice("bad", "First set ", code("default_upstream: docker.io"), " in the server's config, and reload it. dockerd does not tell a mirror that it means Docker Hub."),
    needsCertificate() && notice("warn", "The command reads a client certificate from ", code("client.crt"), " and ", code("client.key"),
      ", but does not install it. Give the runtime one as well, or the node pulls from the upstream."),
    needsPassword() && notice("warn", "The command asks for your login, but writes none to the node. Set ",
      code("auth.anonymous: pull"), ", or the node pulls from the upstream. Images that are named by this address can use a pull secret instead."),
  ];
}

function facts(runtime, url) {
  return [
    url?.protocol === "https:" && (server.fingerprint
      ? make("p", "The command stops unless the ", make("a", { href: "ca.crt", download: "ca.crt" }, "CA certificate"), " that the node gets has this SHA-256 fingerprint.")
      : make("p", "If a private CA signed the server's certificate, copy that CA to the node and add ", code("--ca FILE"), ".")),
    url && make("p", "With ", code("--watch"), " it keeps running as the node's agent, which repairs the settings and reports to this page."),
    runtime === "docker" && make("p", "dockerd mirrors only Docker Hub. For other registries, put this address before the image's name."),
    server.container === "kubernetes" && make("p", "With ", code("nodeConfig.enabled=true"), ", the Helm chart sets up the cluster's own nodes."),
  ];
}

function showSetup() {
  const runtime = $("runtime").value, text = addressText().trim(), url = parseAddress(text);

  if ($("address").value !== addressText()) $("address").value = addressText();
  $("address").ariaInvalid = Boolean(text && !url);
  show("offers", ...offers().some((offer) => offer.url !== url?.origin)
    ? offers().map((offer) => make("button", { value: offer.url, "aria-pressed": offer.url === url?.origin }, `${offer.url} (${offer.source})`)) : []);
  show("setup-notes", ...url ? addressNotes(url) : [text
    ? notice("bad", "Write HOST:PORT, such as 10.0.0.5:5000. Runtimes take no path in a mirror's address.")
    : askForAddress()], ...serverNotes(runtime));
  show("command", url && commandFor(runtime, url));
  $("setup-command").hidden = !url;
  show("setup-facts", ...facts(runtime, url));
}

async function loadServer() {
  return Object.assign(...await Promise.all([load("api/v1/info"), load("api/v1/setup")]));
}

// Where to pull from, as HOST:PORT.
export async function nodeHost() {
  server ??= await loadServer();
  return (parseAddress(addressText().trim()) ?? location).host;
}

// The notes ask for changes to the config, and go away once those are made.
const serverPoller = poller({
  interval: 3000,
  rest: 10,
  load: loadServer,
  show(reply) {
    server = reply;
    showSetup();
  },
  fail: (error) => server || show("setup-notes", notice("bad", error.message)),
});

export function enter() {
  $("runtime").value = place("runtime");
  $("runtime").value ||= "containerd";
  serverPoller.start();
}

export const leave = serverPoller.stop;

function showAll({ pulls: [pull], nodes }) {
  const doubtful = nodes.bypassing + nodes.silent;

  showIfAny("setup-problems", ...doubtful ? [make("strong", `${count(doubtful, "node")} may not use the cache. `), make("a", { href: link({ view: "rollout" }) }, "Show")] : []);
  show("latest-pull", ...pull
    ? [`The latest pull was by ${pull.node}, ${ago(pull.started)}: `, code(shortened(pull.image))]
    : ["Then pull an image on the node. It shows here, and if it does not, ", code("stowage doctor IMAGE --server ADDRESS"), " says why."]);
}

export { showAll as show };

function setAddress(text) {
  typed = text;
  remembered("address", text);
  if (server) showSetup();
}

$("runtime").addEventListener("change", () => move({ runtime: $("runtime").value }));
$("address").addEventListener("input", () => setAddress($("address").value));
$("offers").addEventListener("click", ({ target }) => target.value && setAddress(target.value));
