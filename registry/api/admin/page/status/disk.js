// What fills the disk? The server searches, sorts and pages, so the page holds one page of each list.
import { $, code, make, note, show, showIfAny, showRows } from "./dom.js";
import { ago, clockTime, count, joined, number, percent, shortened, size } from "./format.js";
import { imageStates } from "./image.js";
import { bindField, link, move, place } from "./place.js";
import { load, poller } from "./server.js";

const IMAGES_PER_PAGE = 25;
const SORTS = ["size", "name", "pulls", "last_used"]; // the first is the default

let listing = null, imageQuery = null;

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

const shortName = ({ upstream, repository }) => upstream ? `${upstream}/${repository}` : repository;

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
  load: async (query = imageQuery) => ({ ...await load("api/v1/images", query), query, time: Date.now() }),
  show(reply) {
    listing = reply;
    showIfAny("images-error");
    showImages();
  },
  fail: (error) => showIfAny("images-error", `The list could not be refreshed. ${error.message}`),
});

const differ = (a, b) => JSON.stringify(a) !== JSON.stringify(b);

export function enter() {
  const search = place("search").trim();
  const images = { ...search && { search }, ...ordering(), ...paging("page", IMAGES_PER_PAGE) };

  showSortLinks();
  if (differ(images, imageQuery)) {
    imageQuery = images;
    show("images-note", "Loading…");
    imagePoller.start();
  } else if (listing && !differ(listing.query, images)) {
    showImages(); // its links hold the rest of the address
  }
}

export function leave() {
  imagePoller.stop();
  imageQuery = null;
}

bindField($("search"), "search", { page: "" });
