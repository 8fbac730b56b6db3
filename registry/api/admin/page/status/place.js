// The view, search, order and page are kept in the address after its #, so that they survive a
// reload, can be shared, and change through ordinary links.

const settings = () => new URLSearchParams(location.hash.slice(1));

export const place = (name) => settings().get(name) ?? "";

// The present address with these changes. An empty value removes its setting.
export function link(changes) {
  const changed = settings();
  for (const [name, value] of Object.entries(changes))
    if (value) changed.set(name, value);
    else changed.delete(name);
  return `#${changed}`;
}

// Unlike a link, this adds no step to the browser's history.
export function move(changes) {
  history.replaceState(null, "", link(changes));
  dispatchEvent(new Event("hashchange"));
}

export const onMove = (listener) => addEventListener("hashchange", listener);

// Ties a text field to a setting. `resets` are the changes that go with a new value.
export function bindField(field, name, resets = {}) {
  let timer = null;

  field.value = place(name);
  field.addEventListener("input", () => {
    clearTimeout(timer);
    timer = setTimeout(() => {
      timer = null;
      move({ [name]: field.value, ...resets });
    }, 200);
  });
  onMove(() => {
    if (!timer && field.value !== place(name)) field.value = place(name);
  });
}
