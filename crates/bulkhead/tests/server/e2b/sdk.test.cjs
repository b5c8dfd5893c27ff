// E2B's JavaScript SDKs, against the server that the E2B_* variables name.

const assert = require('node:assert/strict');
const { test } = require('node:test');
const { setTimeout: sleep } = require('node:timers/promises');
const e2b = require('e2b');
const { Sandbox } = require('@e2b/code-interpreter');

async function eventually(holds) {
  for (const start = Date.now(); !(await holds()); await sleep(20)) {
    assert(Date.now() - start < 60_000, `gave up waiting for ${holds}`);
  }
}

const sandboxed = (name, body, options = {}) =>
  test(name, async () => {
    const box = await Sandbox.create(options);
    await body(box).finally(() => box.kill());
  });

sandboxed('lifecycle', async box => {
  const second = await e2b.Sandbox.create({ metadata: { js: 'é &=' }, timeoutMs: 600_000 });
  const pages = Sandbox.list({ limit: 1, query: { metadata: { js: 'é &=' }, state: ['running'] } });
  const ids = [];
  while (pages.hasNext) ids.push(...(await pages.nextItems()).map(it => it.sandboxId));
  assert.deepEqual(ids, [second.sandboxId, box.sandboxId]);
  assert.equal((await second.getInfo()).templateId, 'base');
  await second.setTimeout(1000);
  await eventually(async () => !(await second.isRunning()));
  await assert.rejects(second.getInfo(), e2b.SandboxNotFoundError);
  await assert.rejects(second.commands.run('true'), e2b.TimeoutError);
  await assert.rejects(Sandbox.create({ apiKey: `e2b_${'0'.repeat(40)}` }), e2b.AuthenticationError);

  await box.files.write('file', 'kept');
  assert.deepEqual([await box.pause(), await box.pause()], [true, false]);
  assert.equal((await box.getInfo()).state, 'paused');
  const again = await Sandbox.connect(box.sandboxId);
  assert.equal(await again.files.read('file'), 'kept');
  assert((await box.getMetrics())[0].memTotal > 0);
  const copy = await Sandbox.create((await box.createSnapshot()).snapshotId);
  assert.equal(await copy.files.read('file'), 'kept');
  assert(await copy.kill());
}, { metadata: { js: 'é &=' } });

sandboxed('commands and terminals', async box => {
  const done = await box.commands.run('echo $A $PWD; echo no >&2', { envs: { A: '1' } });
  assert.deepEqual([done.stdout, done.stderr], ['1 /home/user\n', 'no\n']);
  await assert.rejects(box.commands.run('exit 7'), it => it instanceof e2b.CommandExitError && it.exitCode === 7);
  await assert.rejects(box.commands.run('sleep 300', { timeoutMs: 1000 }), e2b.TimeoutError);
  await assert.rejects(box.commands.run('id', { user: 'root' }), e2b.InvalidArgumentError);

  const job = await box.commands.run('cat', { background: true, stdin: true, timeoutMs: 0 });
  await job.disconnect();
  assert((await box.commands.list()).some(it => it.pid === job.pid));
  const again = await box.commands.connect(job.pid);
  await box.commands.sendStdin(job.pid, 'typed');
  await box.commands.closeStdin(job.pid);
  assert.equal((await again.wait()).stdout, 'typed');
  const idle = await box.commands.run('sleep 300', { background: true });
  assert(await idle.kill());
  await assert.rejects(idle.wait(), e2b.CommandExitError);

  let screen = '';
  const shell = await box.pty.create({ cols: 80, rows: 24, onData: it => (screen += Buffer.from(it)) });
  await box.pty.resize(shell.pid, { cols: 132, rows: 50 });
  await box.pty.sendInput(shell.pid, Buffer.from('stty size; exit\n'));
  await shell.wait();
  assert.match(screen, /50 132/);
});

sandboxed('files', async box => {
  assert.deepEqual([await box.files.makeDir('top'), await box.files.makeDir('top')], [true, false]);
  const events = [];
  const watch = await box.files.watchDir('top', it => events.push(`${it.type} ${it.name}`), { recursive: true });
  const made = await box.files.write([{ path: 'top/a/é 1;.txt', data: 'one' }, { path: 'top/b', data: new Blob(['two']) }]);
  assert.deepEqual(made.map(it => it.path), ['/home/user/top/a/é 1;.txt', '/home/user/top/b']);
  await eventually(() => events.includes('create a/é 1;.txt') && events.includes('write b'));
  await watch.stop();

  await box.files.write('zipped', new Blob(['x'.repeat(1 << 20)]).stream(), { gzip: true });
  assert.equal((await box.files.read('zipped', { format: 'bytes' })).length, 1 << 20);
  assert.equal(await new Response(await box.files.read('top/b', { format: 'stream' })).text(), 'two');
  assert.deepEqual((await box.files.list('top', { depth: 2 })).map(it => it.type), ['dir', 'file', 'file']);
  assert.equal((await box.files.rename('top/b', 'c')).size, 3);
  assert((await box.files.getInfo('c')).modifiedTime > new Date('2025'));
  await box.files.remove('top');
  assert(!(await box.files.exists('top')));
  await assert.rejects(box.files.read('top'), e2b.FileNotFoundError);

  const form = new FormData();
  form.append('file', new Blob(['signed']));
  assert((await fetch(await box.uploadUrl('up'), { method: 'POST', body: form })).ok);
  assert.equal(await (await fetch(await box.downloadUrl('up', { useSignatureExpiration: 600 }))).text(), 'signed');
  assert.equal((await fetch(await box.downloadUrl('up', { useSignatureExpiration: -5 }))).status, 401);
});

sandboxed('hosts and the network', async box => {
  await box.files.write('page', 'served');
  await (await box.commands.run('python3 -m http.server 8000', { background: true })).disconnect();
  const url = `${process.env.E2B_API_URL ? 'http' : 'https'}://${box.getHost(8000)}/page`;
  await eventually(async () => (await (await fetch(url)).text()) === 'served');
  assert.equal((await box.commands.run('curl -fs one.test')).stdout, 'mock');
  await assert.rejects(box.commands.run('curl -fs two.test'), e2b.CommandExitError);
}, { network: { denyOut: [e2b.ALL_TRAFFIC], allowOut: ['one.test'] } });

sandboxed('code', async box => {
  const lines = [];
  await box.runCode('x = 1');
  const done = await box.runCode('print("hi"); {"x": x}', { onStdout: it => lines.push(it.line) });
  assert.deepEqual([lines.join(''), done.results[0].json, done.executionCount], ['hi\n', { x: 1 }, 2]);
  assert.equal((await box.runCode('1 / 0')).error.name, 'ZeroDivisionError');
  await assert.rejects(box.runCode('while True: pass', { timeoutMs: 1000 }), e2b.TimeoutError);
  assert.equal((await box.runCode('x')).text, '1');

  const context = await box.createCodeContext({ language: 'javascript', cwd: '/tmp' });
  assert.equal((await box.runCode('process.cwd()', { context })).text, '/tmp');
  assert.equal((await box.listCodeContexts()).length, 2);
  await box.restartCodeContext(context);
  await box.removeCodeContext(context);
  await assert.rejects(box.runCode('1', { context }), e2b.NotFoundError);
});
