// Changes that wait for review in the operator's own sandboxes.

import { get } from "./api.js";
import { badge, card, empty, h, table } from "./dom.js";
import { count, since } from "./format.js";

const TONES = { added: "good", deleted: "bad", modified: "accent", renamed: "accent" };
const OPEN_LINES = 300;

export function reviews() {
  let all;
  const row = (it) => [
    h("a.mono", { href: `#/reviews/${it.name}` }, it.name),
    h("span.mono", it.workspace),
    badge(it.state, it.state === "running" ? "good" : "plain"),
    since(it.created_ms),
  ];
  const none = [
    "Nothing is under review. Start with ",
    h("code", "bulkhead run --workspace-mode review"),
    ".",
  ];
  return {
    refresh: async () => ({ reviews: all } = await get("/reviews")),
    render: () => [
      h(
        "div.title",
        h("h1", "Reviews"),
        h("span.quiet", "Sandboxes of this host whose edits wait for you"),
      ),
      card(
        "reviews",
        null,
        all.length ? table(["Sandbox", "Workspace", "State", ">Age"], all.map(row)) : empty(none),
      ),
    ],
    every: 5000,
  };
}

/** A patch as rows of a kind, the old and the new line's number, and the text. */
function parse(patch) {
  let [old, now] = [null, null];
  return patch.split("\n").flatMap((line) => {
    const hunk = /^@@ -(\d+)\S* \+(\d+)/.exec(line);
    if (hunk) [old, now] = [+hunk[1], +hunk[2]];
    if (line.startsWith("diff ")) old = null;
    if (
      !line ||
      (old === null &&
        /^(diff|index|---|\+\+\+|new file mode 100644|deleted file|similarity|rename)/.test(line))
    )
      return [];
    if (hunk || old === null || line[0] === "\\") return [["note", "", "", line]];
    if (line[0] === "+") return [["added", "", now++, line]];
    return [line[0] === "-" ? ["removed", old++, "", line] : ["same", old++, now++, line]];
  });
}

export function review(name, ui) {
  let diff = null;
  const opened = new Set();

  function file(it) {
    const rows = parse(it.patch ?? "");
    const shown = opened.has(it.path) ? rows : rows.slice(0, OPEN_LINES);
    const tally = (kind) => rows.filter(([own]) => own === kind).length;
    const line = ([kind, old, now, text]) =>
      h(`tr.${kind}`, h("th", old), h("th", now), h("td", text));
    const more = h(
      "button",
      { onclick: () => ui.draw(opened.add(it.path)) },
      `Show all ${rows.length} lines`,
    );
    const heading = [
      h("span.mono", (it.from ? `${it.from} → ${it.path}` : it.path).replaceAll("\n", "\\n")),
      badge(it.status, TONES[it.status]),
      it.conflict && badge("the host has changed this too", "bad"),
      it.run_by_host && badge("the host runs this by itself", "warn"),
      rows.length > 0 && h("span.quiet.end", `+${tally("added")} −${tally("removed")}`),
    ];
    return card(
      null,
      heading,
      shown.length > 0 && h("table.diff", h("tbody", shown.map(line))),
      shown.length < rows.length && h("footer", more),
      it.patch === null &&
        empty("Too large to show here. See ", h("code", `bulkhead diff ${name}`), "."),
    );
  }

  function render() {
    const rest = [
      diff.omitted > 0 && `${count(diff.omitted, "further change")} not shown`,
      diff.git_files > 0 && `${diff.git_files} of git's own files, such as commits`,
    ].filter(Boolean);
    const commands = ["apply", "discard"].map((verb) => h("code", `bulkhead ${verb} ${name}`));
    return [
      h(
        "div.title",
        h("h1.mono", name),
        h(
          "span.quiet",
          `${count(diff.changes.length + diff.omitted, "change")} to `,
          h("span.mono", diff.workspace),
        ),
        h("button.end", { onclick: () => ui.act(load) }, "Reload"),
      ),
      rest.length > 0 &&
        h("p.notice", `Also: ${rest.join("; ")}. See `, h("code", `bulkhead diff ${name}`), "."),
      diff.changes.length
        ? diff.changes.map(file)
        : card("none", null, empty("Nothing has changed.")),
      h("p.quiet", "Finish with ", commands[0], " or ", commands[1], "."),
    ];
  }

  // A look freezes the sandbox for a moment, and a diff should not move while it is read.
  const load = async () => (diff = await get(`/reviews/${encodeURIComponent(name)}`));
  return { refresh: () => diff ?? load(), render, every: 60_000 };
}
