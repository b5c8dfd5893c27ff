// What the QuickJS and Node.js drivers share.

const MAX_TEXT = 1 << 20;
const NAME = String.raw`[\p{ID_Continue}$]+`;
const IMPORT = new RegExp(
  String.raw`(^|;)([ \t]*)import\s*(?:(${NAME})\s*,?\s*)?(?:\*\s*as\s+(${NAME})|\{([^}]*)\})?` +
    String.raw`\s*(?:\bfrom\s*)?("[^"\n]*"|'[^'\n]*')(?:\s*with\s*(\{[^}]*\}))?`,
  'gmu',
);
const EXPORT = /(^|;)([ \t]*)export\s+(?:default\s+|(?=const|let|var|class|function|async)|\{[^}]*\})/gm;

// A module as a script, which has a last value and leaves its variables behind. Lines keep their
// numbers. Only code that is not a valid script comes here.
function asScript(code, load) {
  const imports = (all, before, indent, main, space, names, from, attributes) => {
    const module = `await ${load}(${from}${attributes ? `, { with: ${attributes} }` : ''})`;
    const picked = [main && `default: ${main}`, names?.replace(/\s+as\s+/g, ': ').replace(/\s*(\/\/.*)?\n/g, ' ')];
    const bound = [space && `${space} = ${module}`];
    if (main || names) bound.push(`{ ${picked.filter(Boolean).join(', ')} } = ${module}`);
    const statement = `var ${bound.filter(Boolean).join(', ') || `{} = ${module}`};`;
    return before + indent + statement + '\n'.repeat(all.split('\n').length - 1);
  };
  return code.replace(IMPORT, imports).replace(EXPORT, '$1$2').replace(/\bimport\.meta\b/g, '({})');
}

function clip(text) {
  const more = text.length - MAX_TEXT;
  const kept = more > 0 ? `${text.slice(0, MAX_TEXT)}... (${more} more characters)` : text;
  return kept.replace(/\p{Surrogate}/gu, '\ufffd');
}

const ended = (code, reason = 'exited', more = {}) => ({ exit: { code, reason }, ...more });

function succeeded(value, inspect) {
  return ended(0, 'exited', value === undefined ? {} : { value: { 'text/plain': clip(inspect(value)) } });
}

const INTERRUPTED = ended(130, 'interrupted', {
  error: { name: 'Interrupt', message: 'interrupted', traceback: 'Interrupt: interrupted\n' },
});

function failed(thrown, inspect) {
  const isError = typeof thrown?.message === 'string' && 'stack' in thrown;
  const name = isError ? String(thrown.name) : 'Uncaught';
  const message = isError ? thrown.message : inspect(thrown);
  const lines = isError ? String(thrown.stack ?? '').split('\n') : [];
  const frames = lines.filter(it => /^\s+at /.test(it) && !/bulkhead:|node:|\[eval\]|\(native\)/.test(it));
  const traceback = [`${name}: ${message}`, ...frames, ''].join('\n');
  const error = { name: clip(name), message: clip(message), traceback: clip(traceback) };
  if (name === 'RangeError' || name === 'InternalError') {
    if (/call stack size|stack overflow/i.test(message)) return ended(139, 'stack_overflow', { error });
    if (/out of memory|allocation failed|string too long|invalid (string|array buffer) length/i.test(message)) {
      return ended(137, 'out_of_memory', { error });
    }
  }
  return ended(1, 'exited', { error });
}
