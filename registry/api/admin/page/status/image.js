// The dialog with one image's platforms, layers, attachments, variant and pull command.
import { $, code, make, note, show, state } from "./dom.js";
import { ago, count, joined, number, shellWord, shortened, size } from "./format.js";
import { move, place } from "./place.js";
import { load } from "./server.js";
import { nodeHost } from "./setup.js";

const dialog = $("image");

let shown = "";

export function imageStates({ complete, pinned, upstream, imported }) {
  return [complete ? state("complete", "good") : state("partial", "warn"), " ", pinned && state("pinned", "teal"), " ",
    (imported || !upstream) && state(imported ? "imported" : "pushed", "purple")];
}

// This form needs no mirror on the node. A name cannot hold a colon, so a port follows a "_".
function pullCommand({ upstream, repository, tag, digest }, host) {
  const path = upstream ? `${upstream.replace(":", "_")}/${repository}` : repository;
  return `docker pull ${shellWord(`${host}/${path}${tag ? `:${tag}` : `@${digest}`}`)}`;
}

const facts = (...pairs) => make("dl", ...pairs.filter(([, value]) => value).flatMap(([name, value]) => [make("dt", name), make("dd", value)]));

function layerItem({ digest, media_type, size: bytes, stored }) {
  return make("li.title", code(shortened(digest)),
    make("span.row", !stored && state("not stored", "warn"), note(media_type?.replace(/^application\/(vnd\.)?/, "")), size(bytes)));
}

function manifestItem({ digest, platform, size: bytes, stored, variant, layers }, isOpen) {
  const missing = layers.filter((layer) => !layer.stored).length;

  return make("details", isOpen ? { open: "" } : {},
    make("summary", make("strong", platform ?? "platform not known"), " ", stored && note(joined(size(bytes), count(layers.length, "layer"))), " ",
      !stored ? state("not stored") : missing > 0 && state(`${number(missing)} not stored`, "warn")),
    facts(["Digest", code(digest)], ["zstd variant", variant && code(variant)]),
    make("ul.list", ...layers.map(layerItem)));
}

function attachmentItem({ digest, kind, artifact_type, tag, size: bytes }) {
  return make("li.title", make("span", make("strong", kind === "sbom" ? "SBOM" : kind), " ", code(shortened(digest))),
    make("span.row", note(artifact_type ?? tag), size(bytes)));
}

function details(image, host) {
  const { manifests, attached } = image, first = manifests.find((manifest) => manifest.stored);

  return [
    make("p.row", ...imageStates(image)),
    make("div.command", make("code", { id: "pull-command" }, pullCommand(image, host)),
      make("button", { "data-copy": "pull-command", "aria-live": "polite" }, "Copy")),
    facts(["Digest", code(image.digest)], ["Size", size(image.size)], ["Pulls", number(image.pulls)], ["Last used", ago(image.last_used)],
      ["Pushed", image.pushed && ago(image.pushed)], ["Held by", image.members && count(image.members, "member")],
      ["zstd variant", image.variant ? code(image.variant) : "none"]),
    make("h3", "Platforms and layers"),
    ...manifests.map((manifest) => manifestItem(manifest, manifest === first)),
    !manifests.length && make("p.note", "Only other members hold this image. Their pages show its layers."),
    make("h3", "Attachments"),
    attached.length ? make("ul.list", ...attached.map(attachmentItem)) : make("p.note", "No signature, SBOM or other attachment is stored."),
  ];
}

// Opens or closes the dialog, as the address says.
export async function follow() {
  const name = place("image");

  if (name === shown) return;
  shown = name;
  if (!name) return dialog.close();
  show("image-name", shortened(name));
  show("image-details", make("p.note", "Loading…"));
  if (!dialog.open) dialog.showModal();

  const content = await Promise.all([load("api/v1/image", { image: name }), nodeHost()])
    .then(([image, host]) => details(image, host), (error) => [make("p.notice.bad", error.message)]);
  if (name === shown) show("image-details", ...content);
}

dialog.addEventListener("close", () => dialog.open || move({ image: "" }));
