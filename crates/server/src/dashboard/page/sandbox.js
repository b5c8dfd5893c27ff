// One sandbox.

import { denialTable, tree } from "./activity.js";
import { at, get, optional, post, request, session } from "./api.js";
import { card, empty, facts, h } from "./dom.js";
import { number, since, size, span } from "./format.js";
import { commands, screen } from "./live.js";
import { CPU, MEMORY, plot, sampled } from "./plot.js";
import { metadata, state } from "./sandboxes.js";
import { timeline } from "./timeline.js";

const list = (items) =>
  items?.length > 0 &&
  h(
    "div.chips",
    items.map((it) => h("span.chip.mono", it)),
  );

export function sandbox(id, ui) {
  const [cpu, memory] = [plot(CPU, ui), plot(MEMORY, ui)];
  const [log, desktop, running] = [timeline(id, ui), screen(id, ui), commands(id, ui)];
  let info, samples, usage, rules, change, denials, agents;

  async function refresh() {
    if (!(info = await get(at(id)).catch(optional))) return;
    const granted = (tool) =>
      [info.grants, session.me.ceiling].every((it) => it.tools.includes(tool));
    if (granted("computer")) desktop.refresh();
    [samples, usage, { denials }, { sandboxes: agents }] = await Promise.all([
      sampled(id, samples),
      get(`${at(id)}/usage`),
      get("/denials", { sandbox: id }),
      get("/agents", { sandbox: id }),
      log.refresh(),
      // A look would be logged as a refusal without the tool, and might resume a paused sandbox.
      granted("bash") && info.state === "running" && running.refresh(),
    ]);
    if (log.lastChange() && change !== log.lastChange()) {
      rules = await get(`${at(id)}/rules`).catch(optional);
      change = log.lastChange();
    }
  }

  function title() {
    const verb = info.state === "paused" ? "Resume" : "Pause";
    const remove = () =>
      confirm(`Remove sandbox ${id}, with its files?`) &&
      ui.act(() =>
        request(at(id), { method: "DELETE" }).then(() => (location.hash = "#/sandboxes")),
      );
    return h(
      "div.title",
      h("h1.mono", id),
      state(info),
      metadata(info),
      h(
        "button.end",
        { onclick: () => ui.act(() => post(`${at(id)}/${verb.toLowerCase()}`)) },
        verb,
      ),
      h("button.danger", { onclick: remove }, "Remove"),
    );
  }

  const about = ({ grants }, stats) =>
    facts([
      ["Tenant", info.tenant],
      ["Tier", info.tier],
      ["Image", info.image && h("span.mono", info.image)],
      ["Age", since(info.created_ms)],
      ["Ends in", info.expires_ms && span((info.expires_ms - Date.now()) / 1000)],
      ["Processes", stats && `${stats.processes}${grants.pids ? ` of ${grants.pids}` : ""}`],
      [
        "Disk",
        stats &&
          size(stats.disk_bytes) + (grants.disk_bytes ? ` of ${size(grants.disk_bytes)}` : ""),
      ],
    ]);

  const granted = ({ grants }) =>
    facts([
      ["Hosts", list((rules ?? grants).allow) || "none"],
      ["Except", list((rules ?? grants).deny)],
      ["Secrets", list(grants.secrets)],
      ["Logins", list(grants.logins)],
      ["GPUs", list(grants.gpu)],
      ["Tools", list(grants.tools) || "none"],
    ]);

  const used = () =>
    facts([
      ["Wall time", span(usage.wall_seconds)],
      ["CPU time", span(usage.cpu_seconds)],
      ["GB-seconds", number(usage.gb_seconds)],
      ["GPU time", usage.gpu_seconds > 0 && span(usage.gpu_seconds)],
      ["Traffic", `${size(usage.sent_bytes)} out, ${size(usage.received_bytes)} in`],
      ["Cost", usage.cost > 0 && number(usage.cost)],
    ]);

  function render() {
    if (!info)
      return card("gone", null, empty("There is no such sandbox, or it has been removed."));
    // Each has a place of its own, so that one that appears does not shift the others' state.
    const main = [
      desktop.render(),
      denials.length > 0 && card("denials", "Denials", denialTable(denials, ui)),
      agents.length > 0 && card("agents", "Sub-agents", tree(agents[0].agents)),
      running.render(),
      log.render(),
    ].map((it) => h("div", [it]));
    const side = [
      card("about", "Sandbox", about(info, samples.at(-1))),
      card("grants", "Grants", granted(info)),
      card("usage", "Usage", used()),
    ];
    return [
      title(),
      h("div.pair", cpu(samples, info.grants.cpus), memory(samples, info.grants.memory_bytes)),
      h("div.columns", h("div.stack", main), h("div.stack", side)),
    ];
  }

  return { refresh, render, every: 1000 };
}
