//! A store behind TLS.

use serde_json::json;

use super::start;
use crate::support::Running;

/// Takes TLS on a port that it prints, and passes it on to the address that it is given.
const PROXY: &str = r#"
import asyncio, ssl, sys
async def copy(source, sink):
    while data := await source.read(65536):
        sink.write(data)
    sink.close()
async def serve(reader, writer):
    there = await asyncio.open_connection(*sys.argv[1].split(":"))
    await asyncio.gather(copy(reader, there[1]), copy(there[0], writer), return_exceptions=True)
async def main():
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("cert.pem", "key.pem")
    server = await asyncio.start_server(serve, "127.0.0.1", 0, ssl=context)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()
asyncio.run(main())
"#;

#[test]
fn its_certificate_must_be_trusted() {
    let mut fleet = start("", 1);
    let (client, store) = (fleet.client("acme"), fleet.bucket().relay.address.to_string());
    let (sandbox, host) = (client.create(json!({})), &fleet.pods[0].host);
    let certify = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=store \
                   -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE \
                   -keyout key.pem -out cert.pem";
    host.outside(certify).ok();
    let mut proxy = Running::of(host.command("python3").args(["-c", PROXY, &store]));
    let endpoint = ("AWS_ENDPOINT", format!("https://127.0.0.1:{}", proxy.line()));
    let trust = ("SSL_CERT_FILE", host.path("cert.pem").display().to_string());

    let mut take_with = |variable| {
        fleet.pods[0].kill();
        fleet.pods[0].variables.push(variable);
        fleet.pods[0].spawn();
        fleet.settle();
        fleet.via(0, &sandbox).post("/snapshots", json!({}))
    };
    take_with(endpoint).fails(503, "certificate");
    take_with(trust).ok();
    assert_eq!(fleet.objects("snapshots/").len(), 2);
}
