//! How pods know each other. Every pod derives the same authority from the fleet's key, and gives
//! itself a certificate for its own name.

use std::fmt::Debug;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use hyper::body::{Body, Incoming};
use hyper::{Request, Response, Uri};
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::{self, Client};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use ring::digest::{SHA256, digest};
use ring::hmac;
use rustls::pki_types::{PrivatePkcs8KeyDer, ServerName};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};

use crate::{Error, Result};

/// What comes before the seed of an Ed25519 key in PKCS #8 (RFC 8410).
const SEED_PREFIX: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";
const CONNECT_PATIENCE: Duration = Duration::from_secs(3);
/// Well within the time after which a server closes an idle connection.
const KEPT_OPEN: Duration = Duration::from_secs(30);

/// The fleet's one secret. Whoever has it is a pod.
#[derive(Clone, PartialEq, Eq)]
pub struct Key(pub(crate) [u8; 32]);

impl Debug for Key {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Key")
    }
}

impl Key {
    pub(crate) fn new() -> Result<Self> {
        let bytes = ring::rand::generate(&ring::rand::SystemRandom::new());
        bytes.map(|it| Self(it.expose())).map_err(|_| Error("cannot get random bytes".into()))
    }

    /// `None` unless there are 32.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        bytes.try_into().ok().map(Self)
    }

    /// A key for one purpose, which tells nothing of the others.
    pub fn derive(&self, purpose: &str) -> [u8; 32] {
        let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &self.0), purpose.as_bytes());
        std::array::from_fn(|at| tag.as_ref()[at])
    }
}

/// Six letters and digits that stand for a pod. The ids of the sandboxes that it makes start so.
pub fn tag(pod: &str) -> String {
    data_encoding::BASE32_DNSSEC.encode(digest(&SHA256, pod.as_bytes()).as_ref())[..6].into()
}

fn certified_name(pod: &str) -> String {
    format!("pod-{}.invalid", tag(pod))
}

/// One pod's side of every connection between pods.
#[derive(Debug)]
pub struct Identity {
    /// Takes only the fleet's pods.
    pub server: Arc<ServerConfig>,
    client: ClientConfig,
}

impl Identity {
    /// That of `pod`, in the fleet with `key`.
    pub fn new(key: &Key, pod: &str) -> Result<Self> {
        Self::certify(key, pod).map_err(|cause| Error::of("make the pod's certificate", &*cause))
    }

    fn certify(key: &Key, pod: &str) -> Result<Self, Box<dyn std::error::Error>> {
        let seed = [SEED_PREFIX, &key.derive("authority")].concat();
        let signer = KeyPair::from_pkcs8_der_and_sign_algo(&seed.into(), &rcgen::PKCS_ED25519)?;
        let mut authority = CertificateParams::default();
        authority.distinguished_name.push(DnType::CommonName, "Bulkhead fleet");
        authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        let authority = CertifiedIssuer::self_signed(authority, signer)?;
        let own = KeyPair::generate()?;
        let leaf = CertificateParams::new([certified_name(pod)])?.signed_by(&own, &authority)?;
        let chain = || vec![leaf.der().clone()];
        let private = || PrivatePkcs8KeyDer::from(own.serialize_der()).into();

        let mut roots = RootCertStore::empty();
        roots.add(authority.der().clone())?;
        #[expect(deprecated, reason = "the gateway has the same provider")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let (roots, versions) = (Arc::new(roots), &[&rustls::version::TLS13]);
        let peers = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone());
        let server = ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(versions)?
            .with_client_cert_verifier(peers.build()?)
            .with_single_cert(chain(), private())?;
        let client = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(versions)?
            .with_root_certificates(roots)
            .with_client_auth_cert(chain(), private())?;
        Ok(Self { server: server.into(), client })
    }

    /// Connections to `pod`. Another that has come to have its address is refused.
    pub fn link<B>(&self, pod: &str, address: SocketAddr) -> Result<Link<B>>
    where
        B: Body<Data: Send> + Send,
    {
        let name = ServerName::try_from(certified_name(pod));
        let name = name.map_err(|cause| Error::of("name a pod", &cause))?;
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(CONNECT_PATIENCE));
        tcp.set_keepalive(Some(KEPT_OPEN));
        let tls = HttpsConnectorBuilder::new()
            .with_tls_config(self.client.clone())
            .https_only()
            .with_server_name_resolver(FixedServerNameResolver::new(name))
            .enable_http1()
            .wrap_connector(tcp);
        let mut client = Client::builder(TokioExecutor::new());
        client.pool_timer(TokioTimer::new()).pool_idle_timeout(KEPT_OPEN);
        Ok(Link { client: client.build(tls), address })
    }
}

/// A pool of connections to one pod.
#[derive(Debug)]
pub struct Link<B> {
    client: Client<HttpsConnector<HttpConnector>, B>,
    /// Where it dials.
    pub address: SocketAddr,
}

impl<B> Link<B>
where
    B: Body<Data: Send, Error: Into<Box<dyn std::error::Error + Send + Sync>>>,
    B: Send + Unpin + 'static,
{
    /// Sends the request's path and query to this pod, whatever else its URL says.
    pub async fn send(&self, mut request: Request<B>) -> Result<Response<Incoming>, legacy::Error> {
        let path = request.uri().path_and_query().map_or("/", |it| it.as_str());
        let url = Uri::builder().scheme("https").authority(self.address.to_string());
        *request.uri_mut() = url.path_and_query(path).build().unwrap_or_default();
        self.client.request(request).await
    }
}

#[cfg(test)]
mod tests {
    use http_body_util::Empty;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    /// Whether `client` gets an answer from `server`, which it takes to be `meant`.
    async fn talks(client: &Identity, server: &Identity, meant: &str) -> bool {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let link = client.link(meant, listener.local_addr().unwrap()).unwrap();
        let acceptor = tokio_rustls::TlsAcceptor::from(server.server.clone());
        tokio::spawn(async move {
            let mut stream = acceptor.accept(listener.accept().await?.0).await?;
            _ = stream.read(&mut [0; 1024]).await?;
            stream.write_all(b"HTTP/1.1 204 No Content\r\n\r\n").await
        });
        link.send(Request::new(Empty::<bytes::Bytes>::new())).await.is_ok()
    }

    #[tokio::test]
    async fn only_the_pod_that_is_meant_answers_and_only_to_a_pod() {
        let (ours, theirs) = (Key([1; 32]), Key([2; 32]));
        let pod = |key, name| Identity::new(key, name).unwrap();
        assert!(talks(&pod(&ours, "a"), &pod(&ours, "b"), "b").await);
        assert!(!talks(&pod(&ours, "a"), &pod(&ours, "c"), "b").await);
        assert!(!talks(&pod(&ours, "a"), &pod(&theirs, "b"), "b").await);
        // It trusts the server, so that the refusal is the server's.
        let mut stranger = pod(&ours, "a");
        stranger.client.client_auth_cert_resolver =
            pod(&theirs, "a").client.client_auth_cert_resolver;
        assert!(!talks(&stranger, &pod(&ours, "b"), "b").await);
    }
}
