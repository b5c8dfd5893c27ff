// What a sandbox shows right now: its screen, and the output of its commands.

import { at, get, optional, request } from "./api.js";
import { badge, card, h } from "./dom.js";
import { commandLine } from "./format.js";

const ENDED_SHOWN = 5;

export function screen(id, ui) {
  let [url, busy] = [null, false];
  const replace = (next) => {
    if (url) URL.revokeObjectURL(url);
    url = next;
  };
  ui.signal.addEventListener("abort", () => replace(null));

  /** Takes frames for as long as there is a desktop and someone looks. */
  async function watch() {
    while (!ui.signal.aborted && !document.hidden) {
      const response = await request(`${at(id)}/screen`, { signal: ui.signal }).catch(optional);
      if (!response) return replace(null);
      // With this type, the bytes are no page even if the picture is opened in a tab.
      replace(URL.createObjectURL(new Blob([await response.blob()], { type: "image/png" })));
      ui.draw();
      await new Promise((done) => setTimeout(done, 500));
    }
  }

  return {
    refresh() {
      if (busy) return;
      busy = true;
      watch()
        .catch(() => replace(null))
        .finally(() => (busy = false));
    },
    render: () =>
      url &&
      card(
        "screen",
        ["Screen", badge("live", "good")],
        h("img", { src: url, alt: "The sandbox's screen" }),
      ),
  };
}

export function commands(id, ui) {
  let [all, watched, text] = [[], null, ""];

  async function refresh() {
    all = (await get(`${at(id)}/commands`).catch(optional))?.commands.reverse() ?? [];
    const pid = watched;
    const tail = pid && (await get(`${at(id)}/commands/${pid}/tail`).catch(optional));
    // Colours and cursor moves mean nothing here.
    if (tail && pid === watched)
      text = tail.text.replace(/\x1b\[[0-9;?]*[A-Za-z]|\r(?=\n)/g, "") || "No output.";
  }

  function row({ pid, argv, command, running, code }) {
    const toggle = async () => ([watched, text] = [pid === watched ? null : pid, "Loading…"]);
    const status = running
      ? badge("running", "good")
      : badge(`exit ${code ?? "unknown"}`, code ? "bad" : "plain");
    const button = h(
      "button",
      { "aria-expanded": String(pid === watched), onclick: () => ui.act(toggle) },
      "Output",
    );
    return h(
      "li",
      h("div", h("code", command ?? commandLine(argv)), status, pid > 0 && button),
      pid === watched && h("div.output", h("pre", text)),
    );
  }

  const isShown = (it, index) => it.running || it.pid === watched || index < ENDED_SHOWN;
  const render = () =>
    all.length > 0 && card("commands", "Commands", h("ul.commands", all.filter(isShown).map(row)));
  return { refresh, render };
}
