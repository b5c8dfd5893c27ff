// Serves cells to a stock Node.js, after `cell.js`. Two descriptors are named in the arguments.

const [fs, path, util, vm] = ['fs', 'path', 'util', 'vm'].map(name => require(name));
const [requests, replies] = process.argv.splice(1).map(Number);
const inspector = new (require('inspector').Session)();
inspector.connect();

const inspect = value => util.inspect(value, { depth: 4 });
const say = message => fs.writeFileSync(replies, `${JSON.stringify(message)}\n`);
const hidden = (name, value) => Object.defineProperty(globalThis, name, { value, writable: true, configurable: true });
hidden('display', value => say({ display: succeeded(value, inspect).value ?? {} }));
// Code that the inspector evaluates has no `import()` of its own.
hidden('__import', (name, options) => import(name, options));
// An interrupt can land inside a write, and Node's own stream would then wait for its end for ever.
for (const stream of [process.stdout, process.stderr]) {
  stream._handle?.setBlocking(true);
  stream.write = (chunk, ...rest) => {
    fs.writeFileSync(stream.fd, chunk, typeof rest[0] === 'string' ? rest[0] : 'utf8');
    if (typeof rest.at(-1) === 'function') process.nextTick(rest.at(-1));
    return true;
  };
}
// Otherwise each line queues a callback, which a loop that never yields piles up.
console._ignoreErrors = false;

// Ends the cell that is running.
let settle = null;
let lastCell = false;

// The value behind one of the inspector's descriptions.
function valueOf({ objectId, unserializableValue, value }, then) {
  if (!objectId) return then(unserializableValue ? vm.runInThisContext(unserializableValue) : value);
  hidden('__take', it => (value = it));
  inspector.post('Runtime.callFunctionOn', { objectId, functionDeclaration: 'function () { "use strict"; __take(this) }' });
  inspector.post('Runtime.releaseObjectGroup', { objectGroup: 'cell' });
  return then(value);
}

function isScript(code) {
  try {
    return !!new vm.Script(`async () => {${code}\n}`);
  } catch {
    return false;
  }
}

// The inspector's REPL mode allows `await`, and lets a later cell declare a name again.
function run({ code, name, last, env }) {
  lastCell = last;
  const outer = Object.keys(env).map(key => [key, process.env[key]]);
  Object.assign(process.env, env);
  const own = (settle = verdict => {
    if (settle !== own) return;
    settle = null;
    for (const [key, value] of outer) value === undefined ? delete process.env[key] : (process.env[key] = value);
    say({ done: verdict });
  });
  const fail = error => own(failed(error, inspect));
  const succeed = value => own({ ...succeeded(value, inspect), ...ended(process.exitCode & 255) });
  const heard = (error, answer) => {
    if (error) return setImmediate(fail, new Error(error.message));
    if (answer.exceptionDetails) return valueOf(answer.exceptionDetails.exception, it => setImmediate(fail, it));
    valueOf(answer.result, it => Promise.resolve(it).then(value => setImmediate(succeed, value), fail));
  };
  code = code.replace(/^#!.*/, '');
  const script = (isScript(code) ? code : asScript(code, '__import')).replace(/(?<![.\w$'"`])import(?=\s*\()/g, '__import');
  const expression = `${script}\n//# sourceURL=${name.replace(/[\s'"]/g, '-')}`;
  hidden('__run', () => {
    say('running');
    inspector.post('Runtime.evaluate', { expression, replMode: true, awaitPromise: true, objectGroup: 'cell' }, heard);
  });
  try {
    vm.runInThisContext('__run()', { breakOnSigint: true, filename: 'bulkhead:driver' });
  } catch (error) {
    own(error?.code === 'ERR_SCRIPT_EXECUTION_INTERRUPTED' ? INTERRUPTED : failed(error, inspect));
  }
}

// After the last cell, what it left running decides the verdict, as it would for a script.
function late(verdict) {
  if (settle) return settle(verdict);
  if (!lastCell) return verdict.error && verdict !== INTERRUPTED && process.stderr.write(verdict.error.traceback);
  say({ done: verdict });
  process.exit(verdict.exit.code);
}
process.on('uncaughtException', error => late(failed(error, inspect)));
process.on('SIGINT', () => late(INTERRUPTED));
process.on('beforeExit', () => settle?.(failed(new Error('the code awaits a promise that nothing can settle'), inspect)));

let pending = '';
new (require('net').Socket)({ fd: requests, writable: false }).setEncoding('utf8').on('data', text => {
  pending += text;
  if (!text.endsWith('\n')) return;
  const cell = JSON.parse(pending);
  pending = '';
  run(cell);
});
