// What fills the disk? The server searches, sorts and pages, so the page holds one page of each list.
import { $, bar, code, key, make, note, show, showIfAny, showRows } from "./dom.js";
import { ago, clockTime, count, joined, number, percent, shortened, size } from "./format.js";
import { imageStates } from "./image.js";
import { bindField, link, move, place } from "./place.js";
import { load, poller } from "./server.js";
import { nodeHost } from "./setup.js";

const IMAGES_PER_PAGE = 25, REPOSITORIES_PER_PAGE = 8;
const SORTS = ["size", "name", "pulls", "last_used"]; // the first is the default
const KINDS = [["pushed", "purple"], ["pinned", "teal"], ["evictable", "blue"]];

let disk = null, usage = null, retention = null, listing = null;
let imageQuery = null, usageQuery = null; // what the pollers ask for

export function answer({ disk: { used, limit, evictable } }) {
  return { text: `${size(used)} of ${size(limit)}`, note: joined(limit && `${percent(used / limit)} full`, `${size(evictable)} can be evicted`) };
}

const pageIn = (name) => /^[1-9]\d{0,6}$/.test(place(name)) ? Number(place(name)) : 1;
const paging = (name, limit) => ({ limit, offset: (pageIn(name) - 1) * limit });
const usualOrder = (sort) => sort === "name" ? "asc" : "desc";

function ordering() {
  const sort = SORTS.includes(place("sort")) ? place("sort") : SORTS[0];
  return { sort, order: ["asc", "desc"].includes(place("order")) ? place("order") : usualOrder(sort) };
}

// Moves to the last page if the address names one beyond it.
function showPages(id, name, total, perPage) {
  const page = pageIn(name), last = Math.max(1, Math.ceil(total / perPage));
  const step = (text, to) => to >= 1 && to <= last && to !== page ? make("a", { href: link({ [name]: to }) }, text) : make("span", text);

  if (page > last) return move({ [name]: last });
  showIfAny(id, ...last > 1 ? [step("First", 1), step("Previous", page - 1), make("strong", `Page ${number(page)} of ${number(last)}`),
    step("Next", page + 1), step("Last", last)] : []);
}

function showTotals() {
  const parts = KINDS.filter(([kind]) => usage[kind] && !(kind === "pushed" && usage.bucket)).map(([kind, hue]) => [usage[kind], hue, kind]);
  const rest = disk.used - parts.reduce((sum, [bytes]) => sum + bytes, 0);

  if (rest > 0) parts.push([rest, "grey", "in transfers, the index and what is not listed"]);
  show("usage", bar(disk.limit, ...parts),
    make("p.row.note", ...parts.map(([bytes, hue, label]) => key(`${size(bytes)} ${label}`, hue)),
      make("span", `${size(Math.max(0, disk.limit - disk.used))} free`),
      usage.bucket && make("span", `${size(usage.pushed)} pushed, in the bucket`)));
}

const shortName = ({ upstream, repository }) => upstream ? `${upstream}/${repository}` : repository;

function repositoryRow(repository) {
  const name = shortName(repository), freed = retention?.repositories.find((other) => other.name === repository.name)?.freed;

  return [
    make("a.name", { href: link({ search: name, page: "" }) }, name),
    bar(usage.size, ...KINDS.map(([kind, hue]) => [repository[kind], hue])),
    size(repository.size), size(repository.exclusive), number(repository.images), freed ? size(freed) : "",
  ];
}

function describeRetention() {
  if (!retention) return ["Finding out what retention would free…"];
  if (retention.error) return [`What retention would free is unknown. ${retention.error}`];
  if (!retention.rules) return ["Pushed images stay until they are deleted, because no ", code("retention"), " rule is set."];
  if (!retention.tags && !retention.images) return ["Retention would remove nothing now."];
  return [make("strong", `Retention would free ${size(retention.freed)}`),
    `: ${count(retention.tags, "tag")} and ${count(retention.images, "image")}. `, code("stowage prune --dry-run"), " lists them."];
}

function showUsage() {
  showTotals();
  showRows("repositories", usage.repositories.map(repositoryRow));
  $("repositories").classList.toggle("without-retention", !retention?.repositories.length);
  show("usage-age", `${count(usage.total, "repository", "repositories")} at ${clockTime(usage.time)}`);
  show("retention", ...usage.pushed ? describeRetention() : []);
  showPages("repository-pages", "repositories", usage.total, REPOSITORIES_PER_PAGE);
}

function imageRow(image) {
  const platforms = [...image.platforms, ...image.partial_platforms.map((name) => `${name} (partial)`)];
  const name = shortName(image) + (image.tag ? `:${image.tag}` : `@${shortened(image.digest)}`);

  return [
    make("a.name", { href: link({ image: image.image }) }, name),
    note(platforms.slice(0, 3).join(", "), platforms.length > 3 && ` and ${platforms.length - 3} more`),
    size(image.size), number(image.pulls), note(ago(image.last_used)), imageStates(image),
  ];
}

function showImages() {
  const { images, total, query: { search, offset }, time } = listing;

  showRows("images", images.map(imageRow));
  if (total) show("images-note", `${number(offset + 1)} to ${number(offset + images.length)} of ${count(total, "image")} at ${clockTime(time)}`);
  else if (search) show("images-note", "No image matches.");
  else show("images-note", "No image yet. Pull or push one through this server, or run ", code("stowage warm IMAGE"), ".");
  showPages("image-pages", "page", total, IMAGES_PER_PAGE);
}

function showSortLinks() {
  const { sort, order } = ordering();

  for (const heading of $("images").querySelectorAll("[data-sort]")) {
    const own = heading.dataset.sort, reversed = order === "asc" ? "desc" : "asc";

    heading.ariaSort = own === sort ? `${order}ending` : null;
    heading.firstChild.href = link({ sort: own, order: own === sort ? reversed : usualOrder(own), page: "" });
  }
}

// Each of these requests reads the whole catalog, hence the long rests.
const imagePoller = poller({
  interval: 5000,
  rest: 30,
  async load() {
    // The server does not know an address that was typed into the set-up view.
    const query = imageQuery, search = query.search && query.search.replace(`${await nodeHost()}/`, "");
    return { ...await load("api/v1/images", { ...query, search }), query, time: Date.now() };
  },
  show(reply) {
    listing = reply;
    showIfAny("images-error");
    showImages();
  },
  fail(error) {
    showIfAny("images-error", `The list could not be read. ${error.message}`);
    if (listing && !differ(listing.query, imageQuery)) return; // its note says how old it is
    showRows("images", []);
    show("images-note");
  },
});

const usagePoller = poller({
  interval: 5000,
  rest: 100,
  load: async () => ({ ...await load("api/v1/usage", usageQuery), time: Date.now() }),
  show(reply) {
    usage = reply;
    showIfAny("usage-error");
    showUsage();
  },
  fail(error) {
    showIfAny("usage-error", `The figures could not be read. ${error.message}`);
    if (!usage) show("usage-age");
  },
});

function showRetention(reply) {
  retention = reply;
  if (usage) showUsage();
}

const retentionPoller = poller({
  interval: 5000,
  rest: 100,
  load: () => load("api/v1/prune"),
  show: showRetention,
  fail: (error) => showRetention({ error: error.message, repositories: [] }),
});

const differ = (a, b) => JSON.stringify(a) !== JSON.stringify(b);

export function enter() {
  const search = place("search").trim();
  const images = { search, ...ordering(), ...paging("page", IMAGES_PER_PAGE) };
  const repositories = paging("repositories", REPOSITORIES_PER_PAGE);

  showSortLinks();
  if (!usageQuery) retentionPoller.start();
  if (differ(images, imageQuery)) {
    imageQuery = images;
    show("images-note", "Loading…");
    imagePoller.start();
  } else if (listing && !differ(listing.query, images)) {
    showImages(); // its links hold the rest of the address
  }
  if (differ(repositories, usageQuery)) {
    [usageQuery, usage] = [repositories, null];
    show("usage-age", "Loading…");
    usagePoller.start();
  } else if (usage) {
    showUsage();
  }
}

export function leave() {
  imagePoller.stop();
  usagePoller.stop();
  retentionPoller.stop();
  imageQuery = usageQuery = null;
}

function showAll(status) {
  disk = status.disk;
}

export { showAll as show };

bindField($("search"), "search", { page: "" });
$("repositories").addEventListener("click", ({ target }) => target.href && $("search").scrollIntoView({ block: "center" }));
