// CPU and memory over time.

import { at, get, optional } from "./api.js";
import { h } from "./dom.js";
import { clock, percent, size, span } from "./format.js";

const WINDOWS = [30_000, 60_000, 120_000, 300_000];
const SPARK_MS = 60_000;
const [WIDTH, HEIGHT] = [1000, 100];

export const CPU = { key: "cpu", field: "cpus", title: "CPU", format: percent, least: 0.04 };
export const MEMORY = {
  key: "memory",
  field: "memory_bytes",
  title: "Memory",
  format: size,
  least: 4 << 20,
};

/** A sandbox's samples: those that are `known`, and the server's since then. */
export async function sampled(id, known = []) {
  // The server may replace its last samples with a later one.
  const settled = known.slice(0, -2);
  const stats = await get(`${at(id)}/stats`, { after_ms: settled.at(-1)?.time_ms }).catch(optional);
  if (!stats) return [];
  return [...settled, ...stats.history].filter(
    (it) => it.time_ms >= stats.time_ms - WINDOWS.at(-1),
  );
}

/** Of two samples at almost one moment, the second would only draw a spike. */
const series = (samples, { field }) =>
  samples
    .filter((it, index) => !(it.time_ms - samples[index - 1]?.time_ms < 250))
    .map((it) => [it.time_ms, it[field]]);

/** The top of the scale: the limit if use comes near it, else a round number above the peak. */
function top(points, measure, limit) {
  const peak = Math.max(measure.least, ...points.map(([, value]) => value));
  if (limit && peak > limit / 4) return peak > limit * 1.25 ? peak : limit * 1.25;
  const unit = measure === CPU ? 0.0125 : 1;
  return unit * 2 ** Math.ceil(Math.log2((peak * 1.1) / unit));
}

function drawing(points, scale, window, ...marks) {
  const now = points.at(-1)?.[0];
  const places = points.map(([time, value]) => [
    WIDTH * (1 - (now - time) / window),
    HEIGHT * (1 - value / scale),
  ]);
  const line = `M${places.join("L")}`;
  return h(
    "svg",
    { viewBox: `0 -2 ${WIDTH} ${HEIGHT + 4}`, preserveAspectRatio: "none", "aria-hidden": "true" },
    marks,
    places.length > 0 && [
      h("path.area", { d: `${line}V${HEIGHT}H${places[0][0]}Z` }),
      h("path.line", { d: line }),
    ],
  );
}

/** The plot starts narrow and widens with its samples, so that the first ones can be seen. */
const windowOf = (points) => WINDOWS.find((it) => !(points.at(-1)?.[0] - points[0]?.[0] > it));

export function sparkline(samples, measure, limit) {
  const points = series(samples, measure).filter(
    ([time]) => time > samples.at(-1).time_ms - SPARK_MS,
  );
  const value = points.length ? measure.format(points.at(-1)[1]) : "–";
  const picture = drawing(points, top(points, measure, limit), SPARK_MS);
  return h(`div.spark.${measure.key}`, picture, h("span", value));
}

/** A plot that tells the value under the pointer. Returns its `render`. */
export function plot(measure, ui) {
  let pointer = null;
  const point = (event) => {
    const box = event.currentTarget.getBoundingClientRect();
    pointer = event.type === "pointermove" ? (event.clientX - box.left) / box.width : null;
    ui.draw();
  };
  return (samples, limit) => {
    const points = series(samples, measure);
    const [scale, window, now] = [
      top(points, measure, limit),
      windowOf(points),
      points.at(-1)?.[0],
    ];
    const shown = points.find(([time]) => time >= now - (1 - (pointer ?? 1)) * window);
    const level = (kind, share) => {
      const y = HEIGHT * (1 - share);
      return h(`line.${kind}`, { x1: 0, x2: WIDTH, y1: y, y2: y });
    };
    const x = shown && WIDTH * (1 - (now - shown[0]) / window);
    const marks = [
      [0, 0.5, 1].map((share) => level("grid", share)),
      limit && limit <= scale && level("limit", limit / scale),
      shown && pointer !== null && h("line.cursor", { x1: x, x2: x, y1: 0, y2: HEIGHT }),
    ];
    const note =
      shown && pointer !== null ? `at ${clock(shown[0])}` : limit && `of ${measure.format(limit)}`;
    return h(
      `section.card.plot.${measure.key}`,
      { id: measure.key },
      h(
        "header",
        h("h2", measure.title),
        h("output", shown ? measure.format(shown[1]) : "–"),
        h("span.quiet", note),
      ),
      h(
        "div.chart",
        h(
          "div.y",
          [1, 0.5, 0].map((share) => h("span", measure.format(scale * share))),
        ),
        h(
          "div",
          { onpointermove: point, onpointerleave: point },
          drawing(points, scale, window, marks),
        ),
        h("div.x", h("span", `${span(window / 1000)} ago`), h("span", "now")),
      ),
    );
  };
}
