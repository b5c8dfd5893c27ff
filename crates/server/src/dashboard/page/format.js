// Numbers and times, for a person.

const digits = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });

export const number = (it) => (it >= 100 ? whole : digits).format(it);

export const count = (it, noun) => `${whole.format(it)} ${noun}${it === 1 ? "" : "s"}`;

export const percent = (cores) => `${number(Math.round(cores * 1000) / 10)}%`;

export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  return `${number(bytes / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function span(seconds) {
  if (seconds < 1) return `${Math.max(0, Math.round(seconds * 1000))} ms`;
  if (seconds < 60) return `${seconds < 10 ? number(seconds) : Math.floor(seconds)} s`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min`;
  return seconds < 48 * 3600
    ? `${number(seconds / 3600)} h`
    : `${Math.floor(seconds / 86400)} days`;
}

export const since = (ms) => span(Math.max(1, Math.round((Date.now() - ms) / 1000)));

export const clock = (time) => new Date(time).toLocaleTimeString("en-GB");

/** How the API runs a `command`. */
const SHELL = 'command -v bash >/dev/null && exec bash -c "$1"; exec sh -c "$1"';

/** A command's words as a shell would take them. */
export function commandLine(argv = []) {
  if (argv.length === 5 && argv.slice(0, 4).join() === `sh,-c,${SHELL},sh`) return argv[4];
  const word = (it) => (/^[\w@%+=:,./-]+$/.test(it) ? it : `'${it.replaceAll("'", "'\\''")}'`);
  return argv.map(word).join(" ");
}
