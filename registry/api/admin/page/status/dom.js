// Builds and updates elements. Strings only ever become text; the page's policy forbids parsing them.

export const $ = (id) => document.getElementById(id);

const isShown = (child) => child || child === 0;

// make("a.name", { href }, "text"). The attributes may be left out, and so are empty children.
export function make(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);

  if (classes.length) element.className = classes.join(" ");
  if (children[0]?.constructor === Object)
    for (const [name, value] of Object.entries(children.shift())) element.setAttribute(name, value);
  element.append(...children.filter(isShown));
  return element;
}

function update(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeName !== fresh.nodeName || old.nodeType === Node.TEXT_NODE) return old.replaceWith(fresh);
  for (const name of old.getAttributeNames())
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes)
    if (name === "style") old.style.cssText = value; // the policy forbids setting the attribute
    else old.setAttribute(name, value);
  fill(old, [...fresh.childNodes]);
}

// Changes only what differs, so that the focus, a selection and the scroll position stay.
export function fill(parent, children) {
  const old = [...parent.childNodes];
  const fresh = children.filter(isShown).map((child) => child instanceof Node ? child : new Text(child));

  fresh.forEach((child, i) => i < old.length ? update(old[i], child) : parent.append(child));
  old.slice(fresh.length).forEach((child) => child.remove());
}

export const show = (id, ...children) => fill($(id), children);

export function showIfAny(id, ...children) {
  show(id, ...children);
  $(id).hidden = !children.some(isShown);
}

// Each row is a list of cells. A cell gets its column's class, and its label for narrow screens.
export function showRows(id, rows) {
  const columns = $(id).tHead.rows[0].cells;

  fill($(id).tBodies[0], rows.map((cells) => make("tr", ...cells.map((content, i) => {
    const cell = make("td", ...[content].flat());
    cell.className = columns[i].className;
    if (columns[i].dataset.label) cell.dataset.label = columns[i].dataset.label;
    return cell;
  }))));
}

export const note = (...children) => make("span.note", ...children);
export const code = (text) => make("code", text);
export const state = (text, hue = "") => make(`span.state.${hue}`, text);
export const key = (text, hue) => make(`span.key.${hue}`, text);

// Each part is [amount, hue].
export function bar(whole, ...parts) {
  return make("div.bar", ...parts.map(([amount, hue]) => {
    const part = make(`i.${hue}`);
    part.style.width = `${whole ? Math.min(100, 100 * amount / whole).toFixed(1) : 0}%`;
    return part;
  }));
}

// navigator.clipboard does not exist on plain HTTP, so a button with data-copy copies a selection.
document.addEventListener("click", ({ target }) => {
  if (!target.dataset?.copy) return;
  getSelection().selectAllChildren($(target.dataset.copy));
  target.textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl+C";
  setTimeout(() => { target.textContent = "Copy"; }, 3000);
});
