// The QuickJS driver. The host calls `begin`, then runs jobs and calls `step` until it is done.

const { stringify, parse } = JSON;
const unhandled = new Map();
let cell = null;

function evaluate({ code, name }) {
  try {
    host('parse', code, name);
  } catch (error) {
    if (!(error instanceof SyntaxError)) throw error;
    code = asScript(code, 'import');
  }
  return host('script', code, name);
}

function finish(verdict) {
  const result = stringify(session.verdict ?? verdict);
  cell = session.verdict = null;
  unhandled.clear();
  return result;
}

function fire(id, timer) {
  if (timer.every) timer.due = Date.now() + timer.every;
  else session.timers.delete(id);
  timer.action(...timer.values);
}

function findModule(base, name) {
  if (/^\.{0,2}\//.test(name)) return path.resolve(base.startsWith('/') ? path.dirname(base) : '.', name);
  const folder = path.resolve('node_modules', name);
  if (!fs.existsSync(`${folder}/package.json`)) return folder;
  const manifest = require(`${folder}/package.json`);
  const pick = it => (typeof it === 'object' && it ? pick(it['.'] ?? it.import ?? it.default) : it);
  return path.resolve(folder, pick(manifest.exports) ?? manifest.module ?? manifest.main ?? 'index.js');
}

const driver = {
  modules,

  begin(request) {
    const own = (cell = { ...parse(request), outcome: null });
    if (own.setting) {
      Object.assign(session, { cwd: own.setting.cwd ?? '/', began: clock() });
      process.env = own.setting.env;
    }
    const run = async () => (await evaluate(own)).value;
    run().then(value => (own.outcome = { value }), error => (own.outcome = { error }));
    return '';
  },

  // The verdict, or the milliseconds to wait before the next step.
  step() {
    const { outcome, last } = cell;
    if (outcome && 'error' in outcome) return finish(failed(outcome.error, inspect));
    for (const reason of unhandled.values()) return finish(failed(reason, inspect));
    let next = null;
    for (const entry of session.timers) if (!next || entry[1].due < next[1].due) next = entry;
    if (outcome && !(next && last)) {
      return finish({ ...succeeded(outcome.value, inspect), ...ended(process.exitCode & 255) });
    }
    if (!next) return finish(failed(new Error('the code awaits a promise that nothing can settle'), inspect));
    const wait = next[1].due - Date.now();
    if (wait <= 0) fire(...next);
    return String(Math.ceil(Math.min(Math.max(wait, 0), 2 ** 31)));
  },

  interrupted: () => finish(INTERRUPTED),
  failed: error => finish(failed(error, inspect)),
  rejected: (promise, reason) => void unhandled.set(promise, reason),
  handled: promise => void unhandled.delete(promise),

  resolve(base, name) {
    const builtin = name.replace(/^node:/, '');
    if (modules[builtin]) return `node:${builtin}`;
    const found = findModule(base, name);
    const candidates = [found, `${found}.js`, `${found}.mjs`, `${found}/index.js`];
    const chosen = candidates.find(it => fs.existsSync(it) && fs.statSync(it).isFile());
    if (!chosen) throw missing(name);
    return chosen;
  },

  load(name) {
    if (name.startsWith('node:')) {
      const names = Object.keys(modules[name.slice(5)]);
      return `const all = __bulkhead.modules[${stringify(name.slice(5))}]; export default all; export const { ${names} } = all;`;
    }
    const source = fs.readFileSync(name, 'utf8');
    return name.endsWith('.json') ? `export default ${stringify(parse(source))};` : source;
  },
};
