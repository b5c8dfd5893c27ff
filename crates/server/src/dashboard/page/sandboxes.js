// The list of sandboxes.

import { get, session } from "./api.js";
import { badge, card, choice, empty, h, sandboxLink, table } from "./dom.js";
import { since } from "./format.js";
import { CPU, MEMORY, sampled, sparkline } from "./plot.js";

/** Each row costs a call at each refresh. */
const ROWS = 20;

export const state = (it) => badge(it.state, it.state === "running" ? "good" : "warn");

export const metadata = (it) =>
  h(
    "div.chips",
    Object.entries(it.metadata).map(([key, value]) => h("span.chip", h("b", key), value)),
  );

export function sandboxes(_, ui) {
  let [all, listed, page, search, only, denials] = [[], 0, 0, "", "all", []];
  let samples = new Map();

  const matching = () =>
    all.filter((it) => {
      const words = [it.id, it.tenant, ...Object.entries(it.metadata).flat()].join(" ");
      return ["all", it.state].includes(only) && words.toLowerCase().includes(search);
    });
  const visible = () => matching().slice(page * ROWS, (page + 1) * ROWS);
  const change = (work) => (it) => ui.act(async () => work(it));

  async function list() {
    const found = [];
    for (let after = null; ;) {
      const answer = await get("/sandboxes", { limit: 1000, after });
      found.push(...answer.sandboxes);
      if (!(after = answer.next)) return found;
    }
  }

  async function refresh() {
    // A long list is read less often.
    if (Date.now() - listed > all.length * 10) {
      [all, { denials }] = await Promise.all([list(), get("/denials")]);
      listed = Date.now();
    }
    page = Math.max(0, Math.min(page, Math.ceil(matching().length / ROWS) - 1));
    const sample = async ({ id }) => [id, await sampled(id, samples.get(id))];
    samples = new Map(await Promise.all(visible().map(sample)));
  }

  function row(it) {
    const denied = denials.filter((denial) => denial.sandbox === it.id && !denial.allowed).length;
    return [
      [sandboxLink(it.id), metadata(it)],
      h("div.chips", state(it), denied > 0 && badge(`${denied} denied`, "bad")),
      ...(session.me.operator ? [it.tenant] : []),
      it.tier,
      sparkline(samples.get(it.id) ?? [], CPU, it.grants.cpus),
      sparkline(samples.get(it.id) ?? [], MEMORY, it.grants.memory_bytes),
      since(it.created_ms),
    ];
  }

  function render() {
    const [found, running] = [matching().length, all.filter((it) => it.state === "running").length];
    const oninput = change(
      ({ target }) => ([search, page] = [target.value.trim().toLowerCase(), 0]),
    );
    const hint = "Filter by id, tenant or metadata";
    const turn = (label, by, disabled) =>
      h("button", { disabled, onclick: change(() => (page += by)) }, label);
    const tenant = session.me.operator ? ["Tenant"] : [];
    const headings = ["Sandbox", "State", ...tenant, "Tier", "CPU", "Memory", ">Age"];
    const none = all.length
      ? "No sandbox matches."
      : "There are no sandboxes. One appears here when a client makes it.";
    return [
      h(
        "div.title",
        h("h1", "Sandboxes"),
        h("span.quiet", `${running} running, ${all.length - running} paused`),
        h("input.end", { type: "search", placeholder: hint, "aria-label": hint, oninput }),
        choice(
          ["all", "running", "paused"],
          only,
          change((it) => ([only, page] = [it, 0])),
        ),
      ),
      card("sandboxes", null, found ? table(headings, visible().map(row)) : empty(none)),
      found > ROWS &&
        h(
          "div.title",
          h("span.quiet.end", `Page ${page + 1} of ${Math.ceil(found / ROWS)}`),
          turn("Newer", -1, page === 0),
          turn("Older", 1, (page + 1) * ROWS >= found),
        ),
    ];
  }

  return { refresh, render };
}
