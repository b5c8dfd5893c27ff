// What was used, by tenant, sandbox or call.

import { get, request } from "./api.js";
import { card, choice, empty, h, table } from "./dom.js";
import { number, size, span } from "./format.js";

const [ROWS, LOADED] = [200, 10_000];
const MEASURES = [
  ["wall_seconds", "Wall time", span],
  ["cpu_seconds", "CPU time", span],
  ["gb_seconds", "GB-seconds", number],
  ["gpu_seconds", "GPU time", span],
  ["sent_bytes", "Sent", size],
  ["received_bytes", "Received", size],
  ["cost", "Cost", number],
];
const KEYS = {
  tenant: ["tenant"],
  sandbox: ["sandbox", "tenant"],
  call: ["call", "sandbox", "tenant"],
};

export function usage(_, ui) {
  let [by, totals, rows, more] = ["sandbox", [], [], false];

  async function load(kind) {
    const found = [];
    let after = null;
    do {
      const page = await get("/usage", { by: kind, after });
      found.push(...page.rows);
      after = page.next;
    } while (after && found.length < LOADED);
    totals = kind === "tenant" ? found : (await get("/usage", { by: "tenant" })).rows;
    [by, rows, more] = [kind, found, Boolean(after)];
  }

  async function save() {
    const csv = await (await request(`/usage?by=${by}&format=csv`)).blob();
    const href = URL.createObjectURL(new Blob([csv], { type: "text/csv" }));
    h("a", { href, download: `usage-by-${by}.csv` }).click();
    URL.revokeObjectURL(href);
  }

  function render() {
    const total = (key) => totals.reduce((sum, it) => sum + (it[key] ?? 0), 0);
    const measures = MEASURES.filter(
      ([key]) => !["gpu_seconds", "cost"].includes(key) || total(key),
    );
    const tile = ([key, title, format]) =>
      h("div.card.tile", h("span.quiet", title), h("output", format(total(key))));
    const shown = rows.toSorted((a, b) => b.cpu_seconds - a.cpu_seconds).slice(0, ROWS);
    const row = (it) => [
      ...KEYS[by].map((key) => h(key === "tenant" ? "span" : "span.mono", [it[key]])),
      h("meter", {
        value: it.cpu_seconds,
        max: shown[0].cpu_seconds || 1,
        "aria-label": "CPU time",
      }),
      ...measures.map(([key, , format]) => format(it[key] ?? 0)),
    ];
    const names = KEYS[by].map((it) => it[0].toUpperCase() + it.slice(1));
    const headings = [...names, "CPU", ...measures.map(([, title]) => `>${title}`)];
    return [
      h(
        "div.title",
        h("h1", "Usage"),
        h("span.quiet.end", "by"),
        choice(Object.keys(KEYS), by, (it) => ui.act(() => load(it))),
        h("button", { onclick: () => ui.act(save) }, "Export CSV"),
      ),
      h("div.tiles", measures.map(tile)),
      card(
        "usage",
        null,
        rows.length ? table(headings, shown.map(row)) : empty("Nothing has been used yet."),
        rows.length > ROWS &&
          h(
            "footer.quiet",
            `The ${ROWS} with the most CPU time, of ${more ? "the first " : ""}${rows.length}. The export has all.`,
          ),
      ),
    ];
  }

  return { refresh: () => load(by), render, every: 30_000 };
}
