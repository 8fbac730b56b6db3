// Figures and names as people read them. Ages go by the server's clock, which the browser's may not match.

let clockOffset = 0;

export function setServerTime(timestamp) {
  clockOffset = Date.parse(timestamp) - Date.now();
}

export function size(bytes) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), units.length - 1);
  const value = bytes / 1024 ** power;
  return `${value.toFixed(power && value < 100 ? 1 : 0)}\u00a0${units[power]}`;
}

export function duration(seconds) {
  if (seconds < 120) return `${Math.floor(seconds)}\u00a0s`;
  if (seconds < 7200) return `${Math.floor(seconds / 60)}\u00a0min`;
  return seconds < 172800 ? `${Math.floor(seconds / 3600)}\u00a0h` : `${Math.floor(seconds / 86400)}\u00a0days`;
}

export const secondsSince = (timestamp) => Math.max(0, Date.now() + clockOffset - Date.parse(timestamp)) / 1000;

export function ago(timestamp) {
  if (!timestamp) return "never";
  return secondsSince(timestamp) < 60 ? "just now" : `${duration(secondsSince(timestamp))} ago`;
}

const numbers = new Intl.NumberFormat("en");

export const number = (value) => numbers.format(value);
export const count = (value, one, many = `${one}s`) => `${number(value)} ${value === 1 ? one : many}`;
export const rate = (bytes) => `${size(bytes)}/s`;
export const clockTime = (time) => new Date(time).toLocaleTimeString("en-GB");
export const joined = (...parts) => parts.filter(Boolean).join(" · ");

// Only none is 0%, and only all is 100%.
export function percent(share) {
  if (share > 0 && share < 0.01) return "<1%";
  return share > 0.99 && share < 1 ? ">99%" : `${Math.round(100 * share)}%`;
}

// A host, a path or a config key at the start keeps its spelling.
export const sentence = (text) => text.replace(/^[a-z](?=[a-z']* )/, (first) => first.toUpperCase()).replace(/[^.?!]$/, "$&.");

// Cuts the digest at the end of a name to twelve digits.
export const shortened = (name) => name.replace(/(sha\d+:[0-9a-f]{12})[0-9a-f]+$/, "$1…");

export const shellWord = (text) => /^[\w@%+=:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`;
