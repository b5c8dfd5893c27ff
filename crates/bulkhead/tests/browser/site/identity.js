// What a page or a worker can see of its machine.
async function see(families) {
  const pen = new OffscreenCanvas(1, 1).getContext("2d");
  const width = (font) => ((pen.font = `72px ${font}`), pen.measureText("mmmwwwiil 0123").width);
  const has = (family) => ["monospace", "serif"].some((it) => width(`"${family}", ${it}`) !== width(it));
  const { locale, timeZone } = Intl.DateTimeFormat().resolvedOptions();
  return {
    header: (await (await fetch("/language")).text()).split(",")[0],
    language: navigator.language,
    locale,
    time_zone: timeZone,
    cores: navigator.hardwareConcurrency,
    fonts: families.filter(has),
  };
}
if (!globalThis.document) {
  const answer = async ({ data, ports }) => ports[0].postMessage(await see(data));
  onmessage = answer;
  globalThis.onconnect = ({ ports }) => (ports[0].onmessage = answer);
}
