// Formats values for QuickJS's `console`, much as Node.js does.

const MAX_DEPTH = 4;
const MAX_ITEMS = 100;
const WIDTH = 76;

const quote = text => `'${JSON.stringify(text).slice(1, -1).replace(/\\"/g, '"').replace(/'/g, "\\'")}'`;

function inspect(value, within = []) {
  if (typeof value === 'string') return quote(value);
  if (typeof value === 'bigint') return `${value}n`;
  if (typeof value === 'function') {
    const isClass = /^class\b/.test(Function.prototype.toString.call(value));
    if (isClass) return `[class ${value.name || '(anonymous)'}]`;
    return value.name ? `[Function: ${value.name}]` : '[Function (anonymous)]';
  }
  if (typeof value !== 'object' || value === null) return Object.is(value, -0) ? '-0' : String(value);
  if (within.includes(value)) return '[Circular]';
  if (value instanceof Error) return failed(value, inspect).error.traceback.trimEnd();
  if (value instanceof Date) return isNaN(value) ? 'Invalid Date' : value.toISOString();
  if (value instanceof RegExp) return String(value);

  const kind = Object.getPrototypeOf(value)?.constructor?.name ?? 'Object';
  if (within.length > MAX_DEPTH) return `[${kind}]`;
  const inner = it => inspect(it, [...within, value]);
  const some = (items, count, show) => {
    const shown = [];
    for (const item of items) {
      if (shown.length === MAX_ITEMS) return [...shown, `... ${count - MAX_ITEMS} more items`];
      shown.push(show(item));
    }
    return shown;
  };
  if (Array.isArray(value) || (ArrayBuffer.isView(value) && 'length' in value)) {
    const label = kind === 'Array' ? '' : `${kind}(${value.length}) `;
    return group(`${label}[`, some(value, value.length, inner), ']');
  }
  if (value instanceof Map || value instanceof Set) {
    const show = value instanceof Map ? ([key, it]) => `${inner(key)} => ${inner(it)}` : inner;
    return group(`${kind}(${value.size}) {`, some(value, value.size, show), '}');
  }
  const entry = key => {
    const { get, value: held } = Object.getOwnPropertyDescriptor(value, key);
    return `${/^[A-Za-z_$][\w$]*$/.test(key) ? key : quote(key)}: ${get ? '[Getter]' : inner(held)}`;
  };
  return group(kind === 'Object' ? '{' : `${kind} {`, Object.keys(value).map(entry), '}');
}

function group(open, items, close) {
  if (!items.length) return open + close;
  const line = `${open} ${items.join(', ')} ${close}`;
  const short = items.every(it => it.length < 12) && open.endsWith('[');
  if ((short || line.length <= WIDTH) && !line.includes('\n')) return line;
  return `${open}\n${items.join(',\n').replace(/^/gm, '  ')}\n${close}`;
}

function format(...values) {
  const plain = it => (typeof it === 'string' ? it : inspect(it));
  if (typeof values[0] === 'string' && values.length > 1 && values[0].includes('%')) {
    const forms = { s: plain, d: Number, i: parseInt, f: parseFloat, j: JSON.stringify, o: inspect, O: inspect, c: () => '' };
    const fill = (all, letter) => (letter === '%' ? '%' : values.length ? forms[letter](values.shift()) : all);
    const first = values.shift().replace(/%([sdifjoOc%])/g, fill);
    values.unshift(first);
  }
  return values.map(plain).join(' ');
}
