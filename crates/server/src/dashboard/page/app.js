// Signing in, the frame, and the loop that keeps a page fresh.
//
// A page is a function of its name in the address and of `ui`. It returns `refresh`, which loads,
// `render`, which is pure, and optionally `every`, the milliseconds between refreshes.

import { agents, denials } from "./activity.js";
import { get, session } from "./api.js";
import { badge, empty, h, show } from "./dom.js";
import { review, reviews } from "./reviews.js";
import { sandbox } from "./sandbox.js";
import { sandboxes } from "./sandboxes.js";
import { usage } from "./usage.js";

const SECTIONS = {
  sandboxes: { title: "Sandboxes", all: sandboxes, one: sandbox },
  agents: { title: "Agents", all: agents },
  denials: { title: "Denials", all: denials },
  reviews: { title: "Reviews", all: reviews, one: review, operator: true },
  usage: { title: "Usage", all: usage },
};
const logo = () => h("span.logo", h("img", { src: "/dashboard/icon.svg", alt: "" }), "Bulkhead");
let leave = new AbortController();

function signIn(problem) {
  leave.abort();
  session.token = session.me = null;
  const onsubmit = (event) => {
    event.preventDefault();
    const token = event.target.elements.token.value.trim();
    if (!/^[!-~]+$/.test(token)) return signIn("That is not a token.");
    session.token = token;
    open();
  };
  const field = { id: "token", type: "password", required: "", autocomplete: "off" };
  show(
    document.body,
    h(
      "form.card.sign-in",
      { onsubmit },
      h("h1", logo()),
      h("label", { for: "token" }, "Token"),
      h("input", field),
      h("button.primary", "Sign in"),
      problem && h("p.alert", { role: "alert" }, problem),
      h("p.quiet", "Make one with ", h("code", "bulkhead token create NAME --operator")),
    ),
  );
  document.getElementById("token").focus();
}

function frame(current) {
  const { token: name, tenant, operator } = session.me;
  const links = Object.entries(SECTIONS)
    .filter(([, it]) => operator || !it.operator)
    .map(([key, it]) =>
      h("a", { href: `#/${key}`, "aria-current": it === current && "page" }, it.title),
    );
  const who = [h("span", name), operator ? badge("operator", "accent") : badge(`tenant ${tenant}`)];
  const out = h("button", { onclick: () => signIn() }, "Sign out");
  return h("header.top", logo(), h("nav", links), h("div.who", who, out));
}

async function open() {
  leave.abort();
  const { signal } = (leave = new AbortController());
  if (!session.token) return signIn();
  try {
    session.me ??= await get("/me");
  } catch (error) {
    return signIn(error.message);
  }
  const [, key, name] = location.hash.split("/");
  const section = Object.hasOwn(SECTIONS, key) ? SECTIONS[key] : SECTIONS.sandboxes;
  document.title = `${section.title} · Bulkhead`;

  let [loaded, stale, refused, wake] = [false, null, null, () => {}];
  const draw = () => {
    if (signal.aborted) return;
    const problem = refused ?? stale;
    const alert = h("p.alert", { role: "alert", hidden: !problem }, problem);
    const body = loaded ? page.render() : !problem && empty("Loading…");
    const lacking = session.unanswered && `This leaves out ${session.unanswered}: no answer came.`;
    const notice = h("p.notice", { role: "status", hidden: !lacking }, lacking);
    show(document.body, frame(section), h("main", { id: location.hash }, alert, notice, body));
  };
  /** Does what the user asked for, and shows its outcome. */
  const act = async (work) => {
    refused = await work().then(
      () => null,
      (error) => error.message,
    );
    draw();
    wake();
  };
  const page = (name && section.one ? section.one : section.all)(name, { draw, act, signal });

  draw();
  while (!signal.aborted) {
    let again = false;
    wake = () => (again = true);
    try {
      if (!document.hidden || !loaded) await page.refresh();
      [loaded, stale] = [true, null];
    } catch (error) {
      if (error.status === 401 && !signal.aborted) return signIn(error.message);
      stale = error.message;
    }
    draw();
    if (!again) await new Promise((done) => setTimeout((wake = done), page.every ?? 2000));
  }
}

addEventListener("hashchange", open);
open();
