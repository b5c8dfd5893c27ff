// A sandbox's audit log, newest first.

import { at, get } from "./api.js";
import { badge, card, choice, empty, h } from "./dom.js";
import { clock, commandLine, count, size, span } from "./format.js";

const [KEPT, PAGE, STEP] = [5000, 1000, 50];

const FILTERS = {
  all: () => true,
  commands: (it) => ["command", "ended", "tool", "nested"].includes(it.kind),
  network: (it) => "host" in it,
  denied: (it) => it.decision?.allowed === false || it.kind === "suppressed",
};

/** Steps of a connection that passed, which add nothing to the connection's own row. */
const isRoutine = (it) =>
  it.decision?.allowed && (["address", "server_name"].includes(it.kind) || it.place === "body");

const words = (text) => text?.replaceAll("_", " ");

/** What a record is about, and the rest. */
function describe(it) {
  switch (it.kind) {
    case "start":
      return [it.name, it.plan?.tier];
    case "command":
      return [commandLine(it.argv)];
    case "ended":
    case "exit":
      return [
        `status ${it.exit?.code}`,
        words(it.exit?.reason),
        it.usage && span(it.usage.wall_ms / 1000),
      ];
    case "nested":
      return [it.name, it.role];
    case "suppressed":
      return [`${it.count} further denials`];
    case "tool":
      return [it.tool, it.input && JSON.stringify(it.input), it.error];
    default:
      return [
        it.host ? it.host + (it.port ? `:${it.port}` : "") : it.change,
        it.record,
        it.method && `${it.method} ${it.path}`,
        it.secret && `${it.secret} in ${it.place}`,
        it.sent != null && `sent ${size(it.sent)}, received ${size(it.received)}`,
        words(it.decision?.reason),
        it.decision?.rule ?? it.request_rule,
        it.body,
        it.error,
      ];
  }
}

function entry(it) {
  const [subject, ...rest] = describe(it);
  const denied = FILTERS.denied(it);
  return h(
    `li.${denied ? "bad" : it.decision ? "good" : "plain"}`,
    h("time", { title: it.time }, clock(it.time)),
    h("span.kind", words(it.kind)),
    h(
      "div",
      denied && badge("denied", "bad"),
      h("span.mono", [subject]),
      h("span.quiet", rest.filter(Boolean).join(" · ")),
    ),
  );
}

export function timeline(id, ui) {
  let [records, after, filter, shown] = [[], null, "all", STEP];

  async function refresh() {
    // A long log is caught up with over several refreshes, so that the plots go on meanwhile.
    for (let pages = 0; pages < 5; pages++) {
      const { records: page, next } = await get(`${at(id)}/audit`, { after, limit: PAGE });
      records = [...records, ...page.filter((it) => !isRoutine(it))].slice(-KEPT);
      after = next;
      if (page.length < PAGE) break;
    }
  }

  function render() {
    const found = records.filter(FILTERS[filter]).reverse();
    const filters = choice(Object.keys(FILTERS), filter, (it) =>
      ui.draw(([filter, shown] = [it, STEP])),
    );
    const older = found.length - shown;
    return card(
      "timeline",
      ["Audit timeline", filters],
      found.length ? h("ol.timeline", found.slice(0, shown).map(entry)) : empty("No such records."),
      older > 0 &&
        h(
          "footer",
          h("button", { onclick: () => ui.draw((shown *= 4)) }, "Show more"),
          h("span.quiet", count(older, "older record")),
        ),
    );
  }

  const lastChange = () => records.findLast((it) => it.kind === "change")?.hash;
  return { refresh, render, lastChange };
}
