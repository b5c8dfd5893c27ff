// What the audit logs tell: who started whom, and what was refused.

import { at, get, post, session } from "./api.js";
import { badge, card, empty, h, sandboxLink, table } from "./dom.js";
import { commandLine, count, size, span } from "./format.js";

function ending({ running, code, reason }) {
  if (running) return badge("running", "good");
  if (!reason) return badge("ended");
  const text = reason === "exited" ? `exit ${code}` : reason.replaceAll("_", " ");
  return badge(text, code ? "bad" : "plain");
}

export const tree = (agents) =>
  h(
    "ul.tree",
    agents.map((it) => {
      const details = [
        it.tier,
        it.memory_bytes && `up to ${size(it.memory_bytes)}`,
        it.cpu_ms != null && `${span(it.cpu_ms / 1000)} of CPU`,
      ];
      return h(
        "li",
        h(
          "div.chips",
          h("b.mono", it.name),
          ending(it),
          h("span.quiet", details.filter(Boolean).join(" · ")),
        ),
        it.argv.length > 0 && h("code", commandLine(it.argv)),
        it.agents.length > 0 && tree(it.agents),
      );
    }),
  );

export function agents() {
  let trees;
  const one = (it) => card(it.sandbox, sandboxLink(it.sandbox), tree(it.agents));
  const none = [
    "No sandbox has started a sub-agent. That takes the ",
    h("code", "subagents"),
    " tool.",
  ];
  return {
    refresh: async () => ({ sandboxes: trees } = await get("/agents")),
    render: () => [
      h("div.title", h("h1", "Agents"), h("span.quiet", "Each has at most its parent's grants")),
      trees.length ? trees.map(one) : card("agents", null, empty(none)),
    ],
  };
}

/** The sandbox chose the host, so the operator reads it once more before it is allowed. */
function allowButton({ sandbox, rule }, ui) {
  const onclick = () =>
    confirm(`Let sandbox ${sandbox} reach ${rule}?`) &&
    ui.act(() => post(`${at(sandbox)}/rules`, { allow: [rule] }));
  return h("button", { onclick, "aria-label": `Allow ${rule}` }, "Allow");
}

export function denialTable(denials, ui, withSandbox = false) {
  const row = (it) => [
    [h("span.mono", it.target), it.agent && h("div.quiet", `by ${it.agent}`)],
    ...(withSandbox ? [sandboxLink(it.sandbox)] : []),
    it.reason,
    it.count,
    it.allowed
      ? badge("now allowed", "good")
      : it.rule && session.me.operator && allowButton(it, ui),
  ];
  const headings = ["Asked for", ...(withSandbox ? ["Sandbox"] : []), "Why", ">Times", ">"];
  return denials.length ? table(headings, denials.map(row)) : empty("Nothing was refused.");
}

export function denials(_, ui) {
  let all;
  const summary = () =>
    `${count(all.filter((it) => !it.allowed).length, "denial")} in present sandboxes`;
  return {
    refresh: async () => ({ denials: all } = await get("/denials")),
    render: () => [
      h("div.title", h("h1", "Denials"), h("span.quiet", summary())),
      card("denials", null, denialTable(all, ui, true)),
    ],
  };
}
