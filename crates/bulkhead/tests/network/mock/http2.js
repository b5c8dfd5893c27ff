// An HTTP/2 server. Usage: node http2.js FOLDER; prints its port.
const fs = require("fs"), http2 = require("http2");
const [key, cert] = ["key", "pem"].map((end) => fs.readFileSync(`${process.argv[2]}/good.${end}`));
const server = http2.createSecureServer({ key, cert });
server.on("stream", (stream, headers) => {
  stream.on("error", () => {});
  const [, route, code] = headers[":path"].split("/");
  const line = `${headers[":method"]} ${headers[":path"]}`;
  fs.appendFileSync(`${process.argv[2]}/seen.jsonl`, JSON.stringify({ line, headers }) + "\n");
  if (route === "cookies") {
    stream.respond({ ":status": 200, "set-cookie": `${code}; Path=/` });
    return stream.end(`${headers.cookie}\n`);
  }
  stream.respond({ ":status": 200 });
  if (route === "mirror") stream.pipe(stream);
  else if (route === "abort") stream.write("first\n", () => setTimeout(abort, 50, stream, code));
  else stream.end(`${headers.authorization}\n`);
});
function abort(stream, how) {
  const error = new Error();
  if (how === "cancel") Object.assign(error, { name: "AbortError" });
  if (how === "session") stream.session.destroy();
  else stream.destroy(error);
}
server.listen(0, "127.0.0.1", () => console.log(server.address().port));
