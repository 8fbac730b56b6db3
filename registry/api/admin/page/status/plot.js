// Throughput in the last minute, from the differences between the server's byte counters.
import { $, key, show } from "./dom.js";
import { clockTime, rate } from "./format.js";

const SPAN = 60000, SMOOTHING = 2500;
const WIDTH = 600, HEIGHT = 100; // the viewBox

const SERIES = [
  { name: "clients", label: "to clients", read: ({ bytes }) => bytes.served_upstream + bytes.served_local },
  { name: "upstreams", label: "from upstreams", read: ({ bytes }) => bytes.fetched },
  { name: "peers", label: "from peers", read: ({ peers }) => peers?.received },
];

let samples = [];

export function addSample(status) {
  const time = Date.now(), { started } = status; // the counters begin again at a restart

  samples = samples.filter((sample) => sample.started === started && sample.time < time && time - sample.time <= SPAN);
  samples.push({ time, started, totals: SERIES.map(({ read }) => read(status)) });
}

function ratesOf(series) {
  return samples.slice(1).map(({ time, totals }, previous) => {
    const base = samples.find((other, i) => i === previous || time - other.time <= SMOOTHING);
    return { time, value: Math.max(0, 1000 * (totals[series] - base.totals[series]) / (time - base.time)) };
  });
}

export function showPlot() {
  const last = samples.at(-1);
  const lines = SERIES.filter((_, i) => last.totals[i] !== undefined).map((series, i) => ({ ...series, points: ratesOf(i) }));
  const peak = Math.max(2 ** 20, ...lines.flatMap(({ points }) => points.map(({ value }) => value)));
  const top = 2 ** Math.ceil(Math.log2(peak));
  const x = ({ time }) => (WIDTH * (1 - (last.time - time) / SPAN)).toFixed(1);
  const y = ({ value }) => (HEIGHT * (1 - value / top)).toFixed(1);

  show("plot-top", rate(top));
  show("plot-end", clockTime(last.time));
  show("rates", ...lines.map(({ name, label, points }) =>
    key(`${points.length ? rate(points.at(-1).value) : "–"} ${label}`, $(`plot-${name}`).classList[0])));
  for (const { name, points } of lines) {
    const [area, line] = $(`plot-${name}`).children;
    const path = points.map((point) => `${x(point)} ${y(point)}`).join("L");

    line.setAttribute("d", path && `M${path}`);
    area.setAttribute("d", path && `M${path}V${HEIGHT}H${x(points[0])}Z`);
  }
}
