// What generated code expects beyond the language: `console`, timers, and a little of Node.js.

const ERRORS = { 2: 'ENOENT', 13: 'EACCES', 17: 'EEXIST', 18: 'EACCES', 20: 'ENOTDIR', 21: 'EISDIR', 28: 'ENOSPC', 30: 'EROFS' };
const session = { cwd: '/', began: 0, verdict: null, timers: new Map(), lastTimer: 0 };

class TextEncoder {
  encode(text = '') {
    const bytes = unescape(encodeURIComponent(String(text).toWellFormed()));
    const array = new Uint8Array(bytes.length);
    for (let at = 0; at < bytes.length; at++) array[at] = bytes.charCodeAt(at);
    return array;
  }
}

const bufferOf = data => (ArrayBuffer.isView(data) ? data.buffer.slice(data.byteOffset, data.byteOffset + data.byteLength) : data);

class TextDecoder {
  decode(data = new ArrayBuffer(0)) {
    return host('decode', '', bufferOf(data));
  }
}

const decode = data => new TextDecoder().decode(data);

// The contents of a file that was read without an encoding.
class Bytes extends Uint8Array {
  toString(encoding) {
    return encoding === 'base64' ? this.toBase64() : encoding === 'hex' ? this.toHex() : decode(this);
  }
}

const path = {
  sep: '/',
  normalize(text) {
    const parts = [];
    for (const part of text.split('/').filter(it => it && it !== '.')) {
      if (part === '..' && parts.length && parts.at(-1) !== '..') parts.pop();
      else if (part !== '..' || !text.startsWith('/')) parts.push(part);
    }
    return (text.startsWith('/') ? '/' : '') + parts.join('/') || '.';
  },
  join: (...parts) => path.normalize(parts.filter(Boolean).join('/')),
  resolve: (...parts) => path.normalize(parts.reduce((at, it) => (it.startsWith('/') ? it : `${at}/${it}`), session.cwd)),
  dirname: text => (text.includes('/') ? text.replace(/\/[^/]*$/, '') || '/' : '.'),
  basename: (text, end) => text.split('/').at(-1).slice(0, end && text.endsWith(end) ? -end.length : undefined),
  extname: text => /[^/](\.[^./]*)$/.exec(text)?.[1] ?? '',
};

function file(operation, name, data = '') {
  const bytes = typeof data === 'string' ? new TextEncoder().encode(data) : data;
  const answer = host(operation, path.resolve(String(name)), bufferOf(bytes));
  if (typeof answer !== 'string') return answer;
  const code = ERRORS[answer] ?? `errno ${answer}`;
  throw Object.assign(new Error(`${code}: cannot ${operation} ${quote(String(name))}`), { code });
}

const fs = {
  readFileSync(name, options) {
    const bytes = new Bytes(file('read', name));
    const encoding = typeof options === 'string' ? options : options?.encoding;
    return encoding ? bytes.toString(encoding) : bytes;
  },
  writeFileSync: (name, data) => void file('write', name, data),
  appendFileSync: (name, data) => void file('append', name, data),
  readdirSync: name => JSON.parse(decode(file('list', name))).sort(),
  unlinkSync: name => void file('unlink', name),
  statSync(name) {
    const { size, folder } = JSON.parse(decode(file('stat', name)));
    return { size, isDirectory: () => folder, isFile: () => !folder };
  },
  existsSync: name => typeof host('stat', path.resolve(String(name)), '') !== 'string',
  mkdirSync(name, options) {
    const whole = path.resolve(name);
    if (options?.recursive && fs.existsSync(whole)) return;
    if (options?.recursive && whole !== '/') fs.mkdirSync(path.dirname(whole), options);
    file('mkdir', name);
  },
};
fs.promises = Object.fromEntries(Object.entries(fs).map(([name, it]) => [name.slice(0, -4), async (...all) => it(...all)]));

const writer = stream => (...values) => void host(stream, `${format(...values)}\n`, '');
const [log, warn] = [writer('stdout'), writer('stderr')];
const marks = { counts: new Map(), times: new Map() };
const console = {
  log, info: log, debug: log, table: log, group: log, groupEnd() {}, warn, error: warn, trace: warn,
  dir: value => log(inspect(value)),
  assert: (holds, ...values) => void (holds || warn('Assertion failed', ...values)),
  count: (label = 'default') => log(`${label}: ${marks.counts.set(label, (marks.counts.get(label) ?? 0) + 1).get(label)}`),
  time: (label = 'default') => void marks.times.set(label, Date.now()),
  timeEnd: (label = 'default') => log(`${label}: ${Date.now() - marks.times.get(label)}ms`),
};

const process = {
  argv: [], env: {}, platform: 'wasi', exitCode: undefined,
  cwd: () => session.cwd,
  stdout: { write: text => !host('stdout', String(text), '') },
  stderr: { write: text => !host('stderr', String(text), '') },
  nextTick: (action, ...values) => queueMicrotask(() => action(...values)),
  exit(code = process.exitCode ?? 0) {
    session.verdict ??= ended(code & 255);
    host('halt', '', '');
    // Only the engine's own interrupt gets past every `catch`.
    for (;;);
  },
};

const timer = repeats => (action, delay, ...values) => {
  const wait = Math.max(Number(delay) || 0, 0);
  session.timers.set(++session.lastTimer, { due: Date.now() + wait, every: repeats ? wait || 1 : 0, action, values });
  return session.lastTimer;
};
const clearTimer = id => void session.timers.delete(id);

// The engine's own generator was seeded at set-up, and would repeat in every session.
let state = null;
Math.random = function random() {
  state ??= new Int32Array(host('random', '', ''));
  const next = () => {
    const sum = (state[0] + state[1] + state[3]++) | 0;
    state[0] = state[1] ^ (state[1] >>> 9);
    state[1] = state[2] + (state[2] << 3);
    state[2] = ((state[2] << 21) | (state[2] >>> 11)) + sum;
    return sum;
  };
  return ((next() >>> 6) * 2 ** 27 + (next() >>> 5)) / 2 ** 53;
};

const modules = { __proto__: null, fs, 'fs/promises': fs.promises, path, process, util: { inspect: it => inspect(it), format, TextEncoder, TextDecoder } };

function missing(name) {
  const known = Object.keys(modules).join(', ');
  return new ReferenceError(`cannot find the module ${quote(name)}: the wasm tier has ES modules in files and parts of ${known}; for Node.js, use --tier native`);
}

function require(name) {
  const found = modules[name.replace(/^node:/, '')];
  if (found) return found;
  if (name.endsWith('.json')) return JSON.parse(fs.readFileSync(name, 'utf8'));
  throw missing(name);
}

const clock = globalThis.performance.now.bind(globalThis.performance);
const globals = {
  console, process, require, TextEncoder, TextDecoder,
  print: log,
  display: value => void host('say', JSON.stringify({ display: succeeded(value, inspect).value ?? {} }), ''),
  performance: { now: () => clock() - session.began },
  setTimeout: timer(false), setInterval: timer(true), clearTimeout: clearTimer, clearInterval: clearTimer,
  setImmediate: (action, ...values) => timer(false)(action, 0, ...values),
};
for (const [name, value] of Object.entries(globals)) {
  Object.defineProperty(globalThis, name, { value, writable: true, configurable: true });
}
