// Serves this folder as https://a.test, and stands in for a second site, *.b.test, that notes
// whatever reaches it. Usage: server.js FOLDER. It ends when its input closes.
const crypto = require("crypto"), fs = require("fs"), http2 = require("http2"), net = require("net");
const { execSync } = require("child_process");

process.chdir(process.argv[2]);
const request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2";
execSync(`${request} -subj /CN=ca -keyout ca.key -out ca.pem &&
  ${request} -subj /CN=site -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key \
    -addext basicConstraints=CA:FALSE -addext 'subjectAltName=DNS:a.test,DNS:*.b.test'`, { stdio: "pipe" });
const tls = { key: fs.readFileSync("key.pem"), cert: fs.readFileSync("cert.pem"), allowHTTP1: true };
const note = (file, line) => fs.appendFileSync(file, line + "\n");
const TYPES = { html: "text/html; charset=utf-8", js: "text/javascript" };

const held = new Map();
let served = 0;
async function first(request, reply) {
  const { pathname, searchParams: query } = new URL(request.url, "https://a.test");
  const send = (body, headers, status = 200) =>
    reply.writeHead(status, { "content-type": TYPES.html, ...headers }).end(body);
  note("first", pathname);
  switch (pathname) {
    case "/echo": {
      const parts = [];
      for await (const part of request) parts.push(part);
      return send(Buffer.concat(parts), { "content-type": "text/plain; charset=utf-8" });
    }
    case "/language": return send(request.headers["accept-language"]);
    case "/redirect": return send("", { location: query.get("to") }, 302);
    case "/cached": return send(String(++served), { "cache-control": "max-age=3600" });
    case "/file":
      return send(Buffer.alloc(Number(query.get("size")), "x"), {
        "content-type": "application/octet-stream",
        "content-disposition": `attachment; filename="${query.get("name")}"`,
      });
    // A page holds back its load event with one of these two, until it has asked for the other.
    case "/hold": case "/release": {
      const other = held.get(query.get("id"));
      return other ? (other(""), send("")) : held.set(query.get("id"), send);
    }
  }
  const file = `${__dirname}${pathname.includes(".") ? pathname : pathname + ".html"}`;
  fs.readFile(file, (error, body) =>
    error ? send("no such page", {}, 404) : send(body, { "content-type": TYPES[file.split(".").pop()] }));
}

const hostOf = (request) => (request.headers[":authority"] ?? request.headers.host).split(".")[0];
const second = http2.createSecureServer(tls, (request, reply) => {
  note("second", hostOf(request));
  reply.writeHead(200, { "access-control-allow-origin": "*", "content-type": TYPES.html });
  reply.end("<button onclick=\"this.textContent = 'pressed afar'\">far</button>");
});
second.on("connection", () => note("second", "connection"));
second.on("upgrade", (request, socket) => {
  note("second", hostOf(request));
  const key = request.headers["sec-websocket-key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11";
  socket.on("error", () => {}).end("HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\n" +
    `Connection: Upgrade\r\nSec-WebSocket-Accept: ${crypto.createHash("sha1").update(key).digest("base64")}\r\n\r\n`);
});
const turn = net.createServer((socket) => (note("second", "turn"), socket.destroy()));
const stun = require("dgram").createSocket("udp4").on("message", () => note("second", "stun"));

const listening = (server, start) =>
  new Promise((done) => server[start](0, "127.0.0.1", () => done(server.address().port)));
Promise.all([http2.createSecureServer(tls, first), second, turn].map((it) => listening(it, "listen"))
  .concat(listening(stun, "bind"))).then((ports) => console.log(ports.join(" ")));
process.stdin.on("end", () => process.exit()).resume();
