//! E2B's SDKs against a fleet. The pod that they call has no room, so it passes every call on.

use std::io;
use std::net::TcpStream;
use std::os::unix::net::UnixListener;
use std::thread;

use crate::cluster::Cluster;
use crate::e2b_suite::suite;
use crate::support::Host;

#[test]
fn the_python_and_javascript_sdks_work_through_another_pod() {
    let (cluster, host) = (Cluster::shared(), Host::new());
    let (release, config) = (cluster.install("fleet"), host.path("../kubeconfig"));
    cluster.write_config(&config, cluster.address(), &release.namespace, &release.token);
    // The suite has a network of its own, and this socket is its way to the API server.
    let listener = UnixListener::bind(host.path("../api.sock")).unwrap();
    thread::spawn(move || {
        for mut pod in listener.incoming().flatten() {
            let mut api = TcpStream::connect(cluster.address()).unwrap();
            let (mut to_pod, mut from_api) = (pod.try_clone().unwrap(), api.try_clone().unwrap());
            thread::spawn(move || io::copy(&mut pod, &mut api));
            thread::spawn(move || io::copy(&mut from_api, &mut to_pod));
        }
    });
    suite(&host, "e2b", "sync", "urls", "", |command| {
        command.env("KUBECONFIG", &config).env("BULKHEAD_FLEET", "fleet");
        command.env("TEST_API_SERVER", cluster.address().to_string());
    });
}
