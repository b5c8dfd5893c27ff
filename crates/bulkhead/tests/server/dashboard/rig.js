// A server, its tokens, and a browser.

const assert = require("node:assert/strict");
const { execFileSync, spawn } = require("node:child_process");
const { once } = require("node:events");
const { chromium } = require("playwright-core");

const bulkhead = (...words) => execFileSync("bulkhead", words, { encoding: "utf8" }).trim();
const rig = { bulkhead, tokens: {} };
let server, browser;

rig.start = async (...flags) => {
  rig.tokens.operator = bulkhead("token", "create", "admin", "--operator");
  for (const name of ["acme", "globex"])
    rig.tokens[name] = bulkhead("token", "create", name, "--tenant", name);
  server = spawn("bulkhead", ["serve", "--listen", "127.0.0.1:0", ...flags], {
    stdio: ["ignore", "pipe", "ignore"],
  });
  const [line] = await once(server.stdout, "data");
  rig.url = String(line).trim().split(" ").at(-1);
  const executablePath = execFileSync("which", ["chromium"], { encoding: "utf8" }).trim();
  browser = await chromium.launch({ executablePath });
};

rig.stop = async () => {
  await browser?.close();
  server.kill();
  await once(server, "exit");
  for (const name of bulkhead("ls", "-q").split("\n").filter(Boolean))
    bulkhead("rm", "--force", name);
};

rig.call = (who, method, path, body) => {
  const headers = { authorization: `Bearer ${rig.tokens[who]}` };
  return fetch(`${rig.url}/v1${path}`, { method, headers, body: JSON.stringify(body) });
};

rig.json = async (...call) => {
  const response = await rig.call(...call);
  const text = await response.text();
  assert(response.ok, text);
  return JSON.parse(text);
};

rig.sandbox = async (who, wish = {}) => {
  const { id } = await rig.json(who, "POST", "/sandboxes", wish);
  const path = `/sandboxes/${id}`;
  const start = (command) => rig.call(who, "POST", `${path}/commands`, { command });
  return {
    id,
    path,
    /** Returns its status. */
    run: async (command) =>
      JSON.parse((await (await start(command)).text()).trim().split("\n").at(-1)).code,
    start: async (command) => (await start(command)).body.cancel(),
  };
};

/** A new browser profile, signed in if `who` is given. A script error or a breach of the CSP fails the test. */
rig.open = async (test, who, hash = "") => {
  const context = await browser.newContext({ viewport: { width: 1320, height: 800 } });
  context.setDefaultTimeout(60_000);
  const [page, problems] = [await context.newPage(), []];
  page.on("pageerror", (error) => problems.push(error.stack));
  page.on(
    "console",
    (it) => it.type() === "error" && !/^Failed to load/.test(it.text()) && problems.push(it.text()),
  );
  page.on("request", (it) => it.url().includes(rig.url) || problems.push(it.url()));
  page.on("dialog", (it) => (it.type() === "confirm" ? it.accept() : problems.push(it.message())));
  test.after(async () => {
    await context.close();
    assert.deepEqual(problems, []);
  });
  await page.goto(`${rig.url}/#/${hash.replace(/^\//, "")}`);
  if (who) await rig.signIn(page, rig.tokens[who]);
  return page;
};

rig.signIn = async (page, token) => {
  await page.getByLabel("Token").fill(token);
  await page.getByRole("button", { name: "Sign in" }).click();
};

rig.picture = async (page, name) => {
  const folder = process.env.BULKHEAD_SCREENSHOTS;
  if (folder) await page.screenshot({ path: `${folder}/${name}.png`, fullPage: true });
};

rig.eventually = async (holds) => {
  for (
    const deadline = Date.now() + 60_000;
    !(await holds());
    await new Promise((done) => setTimeout(done, 50))
  )
    assert(Date.now() < deadline, `gave up waiting until ${holds}`);
};

module.exports = rig;
