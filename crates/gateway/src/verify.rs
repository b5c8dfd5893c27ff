//! The gateway as a TLS client. No setting turns verification off.

use std::cell::OnceCell;
use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;
use std::sync::Arc;

use bulkhead_plan::host::Host;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use crate::link::Link;
use crate::{Caller, limits};

const BUNDLE_BYTES: u64 = 4 << 20;

/// Trusts the system's roots, the caller's `$SSL_CERT_FILE` and the plan's `ca` files.
#[derive(Default)]
pub struct Verifier {
    bundles: Vec<Vec<u8>>,
    added: Vec<CertificateDer<'static>>,
    connector: OnceCell<TlsConnector>,
}

impl Verifier {
    pub fn new(caller: Caller<'_>) -> Self {
        let system = caller.system_roots.into_iter().find(|path| path.is_file());
        let own = (caller.variable)("SSL_CERT_FILE").map(PathBuf::from);
        let own = own.filter(|path| Some(path) != system.as_ref() && path.is_file());
        // A bundle that cannot be read makes fewer servers pass, not more.
        let read = |path| {
            let mut bytes = Vec::new();
            File::open(path).ok()?.take(BUNDLE_BYTES).read_to_end(&mut bytes).ok().map(|_| bytes)
        };
        let bundles = [system, own].into_iter().flatten().filter_map(read).collect();
        Self { bundles, added: caller.authorities, connector: OnceCell::new() }
    }

    /// Starts TLS to `host`. Returns the clear text, and which of `protocols` the server chose.
    pub async fn connect(
        &self,
        link: Link,
        host: &Host,
        protocols: Vec<Vec<u8>>,
    ) -> io::Result<(Link, Option<Vec<u8>>)> {
        let handshake = self.connector()?.with_alpn(protocols).connect(server_name(host)?, link);
        let session = timeout(limits::DIAL, handshake).await??;
        let protocol = session.get_ref().1.alpn_protocol().map(<[u8]>::to_vec);
        Ok((Link::tls(session), protocol))
    }

    pub fn connector(&self) -> io::Result<&TlsConnector> {
        if let Some(connector) = self.connector.get() {
            return Ok(connector);
        }
        let bundled = self.bundles.iter().flat_map(|pem| CertificateDer::pem_slice_iter(pem));
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(bundled.flatten().chain(self.added.iter().cloned()));
        let provider = provider();
        let chains = WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone());
        let unknown = |_| io::Error::other(Error::from(CertificateError::UnknownIssuer));
        let verifier =
            SelfSigned { chains: chains.build().map_err(unknown)?, added: self.added.clone() };
        let config = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(io::Error::other)?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier))
            .with_no_client_auth();
        Ok(self.connector.get_or_init(|| Arc::new(config).into()))
    }
}

/// The name that a certificate for `host` must have.
pub fn server_name(host: &Host) -> io::Result<ServerName<'static>> {
    match host {
        Host::Address(address) => Ok(ServerName::from(*address)),
        Host::Name(name) => name.to_string().try_into().map_err(io::Error::other),
    }
}

/// The one source of cryptography, for both ends.
#[expect(deprecated, reason = "it lacks post-quantum key exchange, but aws-lc is a large C build")]
pub fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

/// What was wrong with the server's certificate, if that is why a handshake failed.
pub fn certificate_problem(error: &io::Error) -> Option<&'static str> {
    use CertificateError::*;
    let Error::InvalidCertificate(problem) = error.get_ref()?.downcast_ref()? else { return None };
    Some(match problem {
        Expired | ExpiredContext { .. } => "it has expired",
        NotValidYet | NotValidYetContext { .. } => "it is not valid yet",
        NotValidForName | NotValidForNameContext { .. } => "it is for another name",
        _ => UNKNOWN_ISSUER,
    })
}

pub const UNKNOWN_ISSUER: &str = "no trusted authority has signed it";

/// Verifies as usual, and also takes a `ca` certificate as a server's own. `openssl req -x509`
/// makes such certificates, OpenSSL accepts them, and webpki alone does not.
#[derive(Debug)]
struct SelfSigned {
    chains: Arc<WebPkiServerVerifier>,
    added: Vec<CertificateDer<'static>>,
}

impl ServerCertVerifier for SelfSigned {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match self.chains.verify_server_cert(leaf, chain, name, ocsp, now) {
            // webpki has checked the dates by the time that it finds this.
            Err(Error::InvalidCertificate(CertificateError::Other(problem)))
                if matches!(problem.0.downcast_ref(), Some(webpki::Error::CaUsedAsEndEntity))
                    && self.added.contains(leaf) =>
            {
                verify_server_name(&ParsedCertificate::try_from(leaf)?, name)?;
                Ok(ServerCertVerified::assertion())
            }
            outcome => outcome,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.chains.verify_tls12_signature(message, leaf, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.chains.verify_tls13_signature(message, leaf, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.chains.supported_verify_schemes()
    }
}
