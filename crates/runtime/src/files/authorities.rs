//! Makes the programs inside trust further certificate authorities.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bulkhead_jail::layout::Cover;
use rustls_pki_types::CertificateDer;
use rustls_pki_types::pem::PemObject;
use sha1::{Digest, Sha1};

use super::View;
use crate::error::{Error, Result, Step, shown};
use crate::paths;

const MAX_BYTES: u64 = 4 << 20;
const BUNDLE: &str = "/etc/bulkhead/ca-bundle.pem";
const ADDED: &str = "/etc/bulkhead/ca-added.pem";
/// Debian and Arch, Fedora, SUSE and Alpine.
pub const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
const JAVA_STORES: [&str; 2] = ["/etc/ssl/certs/java/cacerts", "/etc/pki/java/cacerts"];
/// Chromium has a store of its own, and from version 132 takes further roots as a policy.
const BROWSERS: [&str; 3] = ["/etc/chromium", "/etc/opt/chrome", "/etc/opt/chrome_for_testing"];
/// So has Firefox. Its policy names files, and it takes one certificate from each.
const FIREFOX: &str = "/etc/firefox/policies";
/// For programs that bring roots of their own.
const VARIABLES: [&str; 9] = [
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "PIP_CERT",
    "GIT_SSL_CAINFO",
    "CARGO_HTTP_CAINFO",
    "AWS_CA_BUNDLE",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    NODE,
];
/// Node adds this file to its own roots.
const NODE: &str = "NODE_EXTRA_CA_CERTS";

/// The certificates in some PEM files. A private key beside them is left behind.
pub fn read_authorities(files: &[PathBuf]) -> Result<Vec<CertificateDer<'static>>> {
    let mut all = Vec::new();
    for file in files {
        let bytes = paths::read(file, MAX_BYTES).step_on("read the certificate file", file)?;
        let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        match CertificateDer::pem_slice_iter(text).collect::<Result<Vec<_>, _>>() {
            Ok(found) if !found.is_empty() => all.extend(found),
            _ => {
                return Err(Error::Refused(format!(
                    "{} holds no sound PEM certificate; `openssl x509 -in FILE` converts one",
                    shown(file)
                )));
            }
        }
    }
    Ok(all)
}

/// Adds `added` to the host's or the image's roots, everywhere that programs look for them.
pub fn trust(view: &mut View, added: &[CertificateDer<'_>]) {
    let image = view.image.clone();
    if added.is_empty() {
        // A company's own root is in the system's bundle, and these point programs at that.
        for name in VARIABLES.into_iter().filter(|_| image.is_none()) {
            if let Some(path) = paths::from_variable(name).filter(|path| is_system_bundle(path)) {
                view.set(name, path);
            }
        }
        return;
    }
    let real =
        |path: PathBuf| image.as_ref().map_or_else(|| paths::real(&path), |it| it.real(&path));
    let read = |path: &PathBuf| match &image {
        Some(image) => image.read(path, MAX_BYTES),
        None => paths::read(path, MAX_BYTES).ok(),
    };
    let replace = |view: &mut View, path: &Path, contents: Vec<u8>| match image {
        Some(_) => view.add_file(path, contents),
        None => view.protect(path, &stand_in(contents)),
    };
    let system = SYSTEM_BUNDLES.map(PathBuf::from).into_iter().find_map(real);
    // Our bundle replaces the roots that programs bring, so an image with none gets the host's.
    let hosts = || SYSTEM_BUNDLES.iter().find_map(|path| paths::read(path, MAX_BYTES).ok());
    let mut bundle = system.as_ref().and_then(read).or_else(hosts).unwrap_or_default();
    let pem: String = added.iter().map(|certificate| to_pem(certificate)).collect();
    bundle.extend(b"\n".iter().chain(pem.as_bytes()));

    let beside_java = |bin: PathBuf| bin.join("../lib/security/cacerts");
    let path = view.env.get("PATH").cloned().unwrap_or_default();
    let stores =
        std::env::split_paths(&path).map(beside_java).chain(JAVA_STORES.map(PathBuf::from));
    let stores: BTreeSet<_> = stores.filter_map(real).collect();
    if !stores.is_empty() {
        let store = java_store(CertificateDer::pem_slice_iter(&bundle).flatten().collect());
        stores.iter().for_each(|path| replace(view, path, store.clone()));
    }
    if let Some(system) = system.or_else(|| image.as_ref().map(|_| SYSTEM_BUNDLES[0].into())) {
        replace(view, &system, bundle.clone());
    }
    let listed: Vec<_> = added.iter().map(|der| format!("\"{}\"", STANDARD.encode(der))).collect();
    let policy = format!("{{\"CACertificates\": [{}]}}\n", listed.join(", "));
    for browser in BROWSERS {
        view.add_file(Path::new(browser).join("policies/managed/bulkhead.json"), policy.clone());
    }
    let files: Vec<_> = (0..added.len()).map(|at| format!("{FIREFOX}/bulkhead-{at}.pem")).collect();
    files.iter().zip(added).for_each(|(file, der)| view.add_file(file, to_pem(der)));
    let policy = format!("{{\"policies\": {{\"Certificates\": {{\"Install\": {files:?}}}}}}}\n");
    view.add_file(Path::new(FIREFOX).join("policies.json"), policy);
    view.add_file(BUNDLE, bundle);
    view.add_file(ADDED, pem);
    for name in VARIABLES {
        view.set(name, if name == NODE { ADDED } else { BUNDLE });
    }
}

fn is_system_bundle(path: &Path) -> bool {
    SYSTEM_BUNDLES.map(Path::new).contains(&path)
}

fn stand_in(contents: Vec<u8>) -> Cover {
    Cover::StandIn { length: contents.len() as u64, contents, mode: 0o444 }
}

fn to_pem(certificate: &[u8]) -> String {
    let lines: Vec<_> = certificate.chunks(48).map(|chunk| STANDARD.encode(chunk)).collect();
    format!("-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n", lines.join("\n"))
}

/// A JKS file of trusted certificates, under Java's default password.
fn java_store(certificates: Vec<CertificateDer<'_>>) -> Vec<u8> {
    const MAGIC_AND_VERSION: u64 = 0xfeed_feed_0000_0002;
    const TRUSTED_CERTIFICATE: u32 = 2;
    let text = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();

    let mut store = MAGIC_AND_VERSION.to_be_bytes().to_vec();
    store.extend((certificates.len() as u32).to_be_bytes());
    for (index, certificate) in certificates.iter().enumerate() {
        store.extend(TRUSTED_CERTIFICATE.to_be_bytes());
        store.extend(text(&format!("root-{index}")));
        store.extend(0_u64.to_be_bytes());
        store.extend(text("X.509"));
        store.extend((certificate.len() as u32).to_be_bytes());
        store.extend_from_slice(certificate);
    }
    let password: Vec<_> = "changeit".encode_utf16().flat_map(u16::to_be_bytes).collect();
    let digest =
        Sha1::new().chain_update(password).chain_update("Mighty Aphrodite").chain_update(&store);
    store.extend(digest.finalize());
    store
}
