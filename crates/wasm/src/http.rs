//! Sends `wasi:http` requests as any client would. In a sandbox, that is through the gateway.

use std::io;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::{Request, Response, Uri};
use hyper_util::rt::TokioIo;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, lookup_host};
use tokio_rustls::TlsConnector;
use wasmtime_wasi_http::{Error, RequestOptions, WasiBody, WasiHttpHooks};

use crate::Grants;

type Pending<T> = Box<dyn Future<Output = Result<T, Error>> + Send>;
/// A response, and the work that brings its body.
type Answer = (Response<WasiBody>, Pending<()>);

pub(crate) struct Client {
    online: bool,
    authorities: Option<PathBuf>,
    tls: OnceLock<Option<Arc<ClientConfig>>>,
}

impl Client {
    pub fn new(grants: &Grants) -> Self {
        Self {
            online: grants.network,
            authorities: grants.authorities.clone(),
            tls: OnceLock::new(),
        }
    }

    fn tls(&self) -> Option<Arc<ClientConfig>> {
        let configure = || {
            let mut roots = RootCertStore::empty();
            let listed = CertificateDer::pem_file_iter(self.authorities.as_ref()?).ok()?;
            roots.add_parsable_certificates(listed.flatten());
            #[expect(deprecated, reason = "the gateway has the same provider")]
            let provider = Arc::new(rustls::crypto::ring::default_provider());
            let builder = ClientConfig::builder_with_provider(provider);
            let builder = builder.with_safe_default_protocol_versions().ok()?;
            Some(Arc::new(builder.with_root_certificates(roots).with_no_client_auth()))
        };
        self.tls.get_or_init(configure).clone()
    }
}

impl WasiHttpHooks for Client {
    fn send_request(
        &mut self,
        request: Request<WasiBody>,
        options: Option<RequestOptions>,
        _: Pending<()>,
    ) -> Pending<Answer> {
        if !self.online {
            return Box::new(async { Err(Error::HttpRequestDenied) });
        }
        let tls = (request.uri().scheme_str() == Some("https")).then(|| self.tls());
        Box::new(async move {
            let tls = tls.map(|config| config.ok_or(Error::TlsCertificateError)).transpose()?;
            send(request, options.unwrap_or_default(), tls).await
        })
    }
}

async fn send(
    request: Request<WasiBody>,
    options: RequestOptions,
    tls: Option<Arc<ClientConfig>>,
) -> Result<Answer, Error> {
    let host = request.uri().host().ok_or(Error::HttpRequestUriInvalid)?;
    let host = host.trim_matches(['[', ']']).to_owned();
    let port = request.uri().port_u16().unwrap_or(if tls.is_some() { 443 } else { 80 });
    let stream =
        within(options.connect_timeout, Error::ConnectionTimeout, dial(&host, port)).await?;
    let answer = async {
        let Some(config) = tls else { return exchange(stream, request).await };
        let name = ServerName::try_from(host).map_err(|_| Error::HttpRequestUriInvalid)?;
        let stream = TlsConnector::from(config).connect(name, stream).await.map_err(Error::Tls)?;
        exchange(stream, request).await
    };
    within(options.first_byte_timeout, Error::ConnectionReadTimeout, answer).await
}

async fn dial(host: &str, port: u16) -> Result<TcpStream, Error> {
    let unknown =
        |cause: io::Error| Error::DnsError { rcode: Some(cause.to_string()), info_code: None };
    let addresses: Vec<_> = lookup_host((host, port)).await.map_err(unknown)?.collect();
    TcpStream::connect(&*addresses).await.map_err(Error::Connect)
}

async fn exchange(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    mut request: Request<WasiBody>,
) -> Result<Answer, Error> {
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    let connection = wasmtime_wasi::runtime::spawn(connection);
    // Only a proxy is sent the whole URL.
    *request.uri_mut() = request.uri().path_and_query().cloned().map(Uri::from).unwrap_or_default();
    let response = sender.send_request(request).await?;
    let response = response.map(|body| body.map_err(Error::from).boxed_unsync());
    Ok((response, Box::new(async { Ok(connection.await?) })))
}

async fn within<T>(
    limit: Option<Duration>,
    late: Error,
    work: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    match limit {
        Some(limit) => tokio::time::timeout(limit, work).await.unwrap_or(Err(late)),
        None => work.await,
    }
}
