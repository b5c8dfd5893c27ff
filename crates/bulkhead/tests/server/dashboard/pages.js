// Uses each page as a person would.

const assert = require("node:assert/strict");
const { once } = require("node:events");
const fs = require("node:fs");
const http = require("node:http");
const { after, before, test } = require("node:test");

const rig = require("./rig.js");
const { bulkhead, call, eventually, json, open, picture, sandbox } = rig;

const MARKUP = `<img id=planted src=x onerror=alert(1)><b>`;
const site = http.createServer((_, response) => response.end("hello"));
const see = (within, text) => within.getByText(text).first().waitFor();
const button = (within, name) => within.getByRole("button", { name, exact: true });

before(async () => {
  await once(site.listen(0, "127.0.0.1"), "listening");
  const tools = ["bash", "files", "run_code", "computer", "subagents"].map((it) => `--tool=${it}`);
  const pin = `--resolve=api.example.test:80=127.0.0.1:${site.address().port}`;
  await rig.start(
    "--cpus=1",
    "--memory=512M",
    "--allow=docs.test",
    "--price=cpu_second=0.01",
    pin,
    ...tools,
  );
});
after(() => rig.stop().finally(() => site.close()));

test("nothing shows without a token that works", async (t) => {
  const { id } = await sandbox("acme");
  const page = await open(t);
  await rig.signIn(page, "e2b_0123");
  await see(page.getByRole("alert"), "not one of this server's");
  await picture(page, "sign-in");
  for (const path of [
    "/agents",
    "/denials",
    "/reviews",
    "/reviews/a",
    `/sandboxes/${id}/commands/2/tail`,
  ])
    assert.equal((await call("nobody", "GET", path)).status, 401);

  const token = bulkhead("token", "create", "brief", "--tenant", "acme");
  await rig.signIn(page, token);
  await see(page, id);
  await page.reload();
  await see(page, id);
  assert.deepEqual(await page.context().cookies(), []);
  assert(!page.url().includes(token));
  bulkhead("token", "revoke", "brief");
  await see(page.getByRole("alert"), "revoked");
  assert.equal(await page.getByText(id).count(), 0);
});

test("plots follow a sandbox's CPU and memory, and it can be paused and removed", async (t) => {
  const busy = await sandbox("acme", { metadata: { task: "train the ranker", team: "search" } });
  const page = await open(t, "acme", busy.path);
  const figure = async (name) =>
    (await page.locator(`#${name} output`).textContent()).split(/[ %]/);
  await eventually(async () => (await figure("memory"))[0] > 0);
  await busy.start(
    `python3 -c 'held = b"x" * (200 << 20)\nprint("epoch 1", flush=True)\nwhile True: pass'`,
  );
  await eventually(async () => (await figure("memory"))[0] >= 200 && (await figure("cpu"))[0] > 1);
  await eventually(
    async () => (await page.locator("#memory .line").getAttribute("d")).split("L").length > 3,
  );
  await button(page, "Output").click();
  await see(page.locator(".output"), "epoch 1");
  await page.locator("#cpu svg").hover();
  await see(page.locator("#cpu"), /^at \d/);
  await picture(page, "sandbox");

  await button(page, "Pause").click();
  await button(page, "Resume").waitFor();
  assert.equal((await json("acme", "GET", busy.path)).state, "paused");
  await button(page, "Remove").click();
  await page.getByRole("heading", { name: "Sandboxes" }).waitFor();
  assert.equal((await call("acme", "GET", busy.path)).status, 404);
});

test("only an operator can allow what was denied, and then it works", async (t) => {
  const box = await sandbox("acme", { metadata: { task: "fetch prices" } });
  const fetching = "curl -sS http://api.example.test/prices";
  assert.notEqual(await box.run(fetching), 0);

  const tenant = await open(t, "acme", "denials");
  await see(tenant, "api.example.test");
  assert.equal(await tenant.getByRole("button", { name: /^Allow/ }).count(), 0);
  assert.equal(
    (await call("acme", "POST", `${box.path}/rules`, { allow: ["api.example.test"] })).status,
    403,
  );
  assert.deepEqual(await json("globex", "GET", "/denials"), { denials: [] });
  for (const path of ["/denials", "/agents"])
    assert.equal((await call("globex", "GET", `${path}?sandbox=${box.id}`)).status, 404);

  const page = await open(t, "operator", "denials");
  await button(page, "Allow api.example.test").waitFor();
  await picture(page, "denials");
  await button(page, "Allow api.example.test").click();
  await see(page, "now allowed");
  assert.equal(await box.run(fetching), 0);

  await page.getByRole("link", { name: box.id }).click();
  const timeline = page.locator("#timeline");
  for (const text of [fetching, "allow api.example.test", "same name"]) await see(timeline, text);
  await picture(page, "timeline");
  await button(timeline, "denied").click();
  await see(timeline, "not allowed");
  assert.equal(await timeline.getByText("same name").count(), 0);
});

test("the tree shows sub-agents beneath their parents", async (t) => {
  const box = await sandbox("acme", { metadata: { task: "plan a release" } });
  assert.equal(
    await box.run("bulkhead run --name linter -- sh -c 'getent hosts child.test; exit 3'"),
    3,
  );
  await box.start(
    "bulkhead run --name planner --tool subagents -- bulkhead run --name tester -- sleep 600",
  );
  const page = await open(t, "acme", "agents");
  const row = (text) => page.locator(".tree li", { hasText: text });
  await see(row("agent-planner").locator("li", { hasText: "agent-tester" }), "running");
  await see(row("agent-linter"), "exit 3");
  await picture(page, "agents");
  const { denials } = await json("acme", "GET", `/denials?sandbox=${box.id}`);
  assert.deepEqual(
    denials.map((it) => [it.target, it.agent.slice(0, 12), it.rule]),
    [["child.test", "agent-linter", null]],
  );
  assert.deepEqual(await json("globex", "GET", "/agents"), { sandboxes: [] });
});

test("an operator reads a review's diff, and a tenant cannot", async (t) => {
  fs.writeFileSync("main.py", "def main():\n    print('hello')\n    return 0\n");
  fs.writeFileSync("notes.txt", "one\n");
  const edits = `sed -i s/hello/goodbye/ main.py; echo two >>notes.txt; echo 'use nix' >.envrc
    echo "-- $0" >"$0"; head -c 2000000 /dev/zero >large`;
  bulkhead("run", "--name", "fix", "--workspace-mode", "review", "--", "sh", "-c", edits, MARKUP);
  fs.writeFileSync("notes.txt", "the host's\n");
  for (const path of ["/reviews", "/reviews/fix"])
    assert.equal((await call("acme", "GET", path)).status, 403);
  for (const name of ["missing", "..%2Ffix"])
    assert.equal((await call("operator", "GET", `/reviews/${name}`)).status, 404);

  const { changes } = await json("operator", "GET", "/reviews/fix");
  const sorted = (all) =>
    all.map(({ patch, ...rest }) => rest).sort((a, b) => a.path.localeCompare(b.path));
  assert.deepEqual(sorted(changes), sorted(JSON.parse(bulkhead("diff", "fix", "--json")).changes));

  const page = await open(t, "operator", "reviews");
  await page.getByRole("link", { name: "fix" }).click();
  const file = (name) => page.locator(".card", { has: page.getByRole("heading", { name }) });
  await see(file("main.py").locator(".added"), "print('goodbye')");
  await see(file("main.py").locator(".removed"), "print('hello')");
  await see(file(".envrc"), "the host runs this by itself");
  await see(file("notes.txt"), "the host has changed this too");
  await see(file("large"), "Too large");
  await see(file(MARKUP).locator(".added"), `+-- ${MARKUP}`);
  assert.equal(await page.locator("#planted").count(), 0);
  await picture(page, "review");
});

test("a sandbox's text stays text, and a look at its output takes none of it away", async (t) => {
  const box = await sandbox("globex", { metadata: { [MARKUP]: MARKUP, turned: "a\u202eb" } });
  const lookup = `getent hosts '${MARKUP}.test'; curl -s -H 'Host: ${MARKUP}' 'http://docs.test/${MARKUP.replaceAll(" ", "")}'`;
  await box.run(`${lookup}; getent hosts plain.test; bulkhead run -- echo '${MARKUP}'`);
  await box.start(`until [ -e go ]; do sleep 0.05; done; echo '${MARKUP}'; sleep 600`);
  const page = await open(t, "operator", box.path);
  await button(page, "Output").first().click();
  await box.run("touch go");
  for (const part of [".title", ".output", "#timeline", "#agents"])
    await see(page.locator(part), MARKUP);
  await see(page.locator(".title"), "a\\u{202e}b");
  await picture(page, "markup");
  assert.equal(await page.locator("#planted").count(), 0);

  const { commands } = await json("globex", "GET", `${box.path}/commands`);
  const stream = await call(
    "globex",
    "GET",
    `${box.path}/commands/${commands.find((it) => it.running).pid}`,
  );
  await call(
    "globex",
    "POST",
    `${box.path}/commands/${commands.find((it) => it.running).pid}/signal`,
    { signal: 9 },
  );
  assert((await stream.text()).includes(btoa(`${MARKUP}\n`)));

  await page.goto(`${rig.url}/#/sandboxes`);
  await see(page, MARKUP);
  assert.equal(await page.locator("#planted").count(), 0);
  // The gateway logs no name with markup, so this answer stands in for one that did.
  const denial = { sandbox: MARKUP, target: MARKUP, reason: MARKUP, rule: MARKUP, count: 1 };
  await page.route("**/v1/denials", (route) => route.fulfill({ json: { denials: [denial] } }));
  await page.getByRole("link", { name: "Denials" }).click();
  await button(page, `Allow ${MARKUP}`).waitFor();
  assert.equal(await page.getByText(MARKUP).count(), 3);
  assert.equal(await page.locator("#planted").count(), 0);
  // Were a string ever given to the parser, the browser would refuse it.
  const other = await page.context().newPage();
  await other.goto(rig.url);
  await assert.rejects(
    other.evaluate(() => (document.body.innerHTML = "<b>")),
    /TrustedHTML/,
  );
});

test("a sandbox's page has another origin, and no way to the dashboard's", async (t) => {
  const box = await sandbox("acme");
  await box.start("echo '<h1>inside</h1>' >index.html; exec python3 -m http.server 8000");
  await eventually(async () => (await box.run("curl -s localhost:8000")) === 0);
  const dashboard = await open(t, "operator");
  await see(dashboard, box.id);

  const page = await dashboard.context().newPage();
  await page.goto(rig.url);
  await rig.signIn(page, rig.tokens.operator);
  await see(page, box.id);
  const reach = (url) => [
    sessionStorage.length,
    fetch(`${url}/health`).then(
      (it) => it.ok,
      () => false,
    ),
  ];
  const probe = () => page.evaluate(`Promise.all((${reach})(${JSON.stringify(rig.url)}))`);
  assert.deepEqual(await probe(), [1, true]);
  const { url } = await json("acme", "GET", `${box.path}/ports/8000`);
  await page.goto(url);
  await see(page, "inside");
  assert.deepEqual(await probe(), [0, false]);
  assert.equal((await page.goto(new URL("/dashboard/app.js", url).href)).status(), 404);

  // A file that is fetched through the API is no page either.
  const file = await call("acme", "GET", `${box.path}/files?path=index.html`);
  assert.equal(file.headers.get("content-type"), "application/octet-stream");
});

test("a desktop's screen is live", async (t) => {
  const box = await sandbox("acme", { metadata: { task: "use a desktop" } });
  const page = await open(t, "acme", box.path);
  await see(page, "Audit timeline");
  assert.equal(await page.locator("#screen").count(), 0);
  await json("acme", "POST", `${box.path}/tools/computer`, { action: "screenshot" });
  const pixel = () =>
    page.locator("#screen img").evaluate((image) => {
      const context = new OffscreenCanvas(1280, 800).getContext("2d");
      if (image.complete && image.naturalWidth) context.drawImage(image, 0, 0);
      return context.getImageData(300, 200, 1, 1).data.join();
    });
  await eventually(async () => (await pixel()).endsWith(",255"));
  assert.notEqual(await pixel(), "0,64,128,255");
  await box.start("DISPLAY=:1 xterm -geometry 100x30+40+40 -bg '#004080' -fg white");
  await eventually(async () => (await pixel()) === "0,64,128,255");
  await picture(page, "screen");
});

test("the list is filtered and paged, and shows a tenant only its own", async (t) => {
  const theirs = await sandbox("globex", { metadata: { task: "theirs" } });
  await call("globex", "POST", `${theirs.path}/pause`);
  const page = await open(t, "operator");
  await see(page, theirs.id);
  await eventually(
    async () => (await page.locator(".cpu .line").first().getAttribute("d")).split("L").length > 1,
  );
  await picture(page, "sandboxes");
  await button(page, "paused").click();
  await eventually(async () => (await page.locator("tbody tr").count()) === 1);

  for (let n = 0; n < 21; n++) await sandbox("acme", { metadata: { batch: `many-${n}` } });
  const tenant = await open(t, "acme");
  await tenant.getByRole("searchbox").fill("THEIRS");
  await see(tenant, "No sandbox matches");
  await tenant.getByRole("searchbox").fill("many");
  await button(tenant, "Older").click();
  await see(tenant, "many-0");
  assert.equal(await tenant.locator("tbody tr").count(), 1);
  assert.equal(await tenant.getByRole("link", { name: "Reviews" }).count(), 0);
});

test("usage is shown and exported", async (t) => {
  const box = await sandbox("globex");
  await box.run("head -c 50000000 /dev/zero | md5sum");
  const page = await open(t, "globex", "usage");
  await see(page.locator("#usage"), box.id);
  await see(page.locator(".tiles"), "Cost");
  assert.equal(await page.getByText("acme").count(), 0);
  await picture(page, "usage");
  await page.route("**/v1/usage?by=*", async (route) => {
    const response = await route.fetch();
    const headers = { ...response.headers(), "bulkhead-unanswered": "fleet-2" };
    await route.fulfill({ response, headers });
  });
  await see(page, "This leaves out fleet-2");
  await page.unrouteAll({ behavior: "wait" });
  await button(page, "call").click();
  await see(page.locator("#usage"), "command");
  const [download] = await Promise.all([
    page.waitForEvent("download"),
    button(page, "Export CSV").click(),
  ]);
  assert.match(
    fs.readFileSync(await download.path(), "utf8"),
    new RegExp(`^globex,${box.id},command,`, "m"),
  );

  await page.emulateMedia({ colorScheme: "dark" });
  await page.setViewportSize({ width: 400, height: 800 });
  await page.goto(`${rig.url}/#${box.path}`);
  await see(page, "Audit timeline");
  assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 400);
  await picture(page, "narrow");
});
