//! Carries `object_store`'s requests.

use std::error::Error;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::BodyExt;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector as Dialler;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpRequestBody,
    HttpResponse, HttpResponseBody, HttpService,
};
use object_store::{ClientConfigKey, ClientOptions};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};

const DIAL: Duration = Duration::from_secs(3);
/// For the head of an answer. A request with a body gets a second more for each `SLOWEST` bytes.
const ANSWER: Duration = Duration::from_secs(20);
const SLOWEST: u64 = 128 << 10;

#[derive(Debug)]
pub struct Connector(ClientConfig);

#[derive(Debug)]
struct Service(Client<HttpsConnector<Dialler>, HttpRequestBody>);

impl Connector {
    pub fn new(trusted: &[u8]) -> io::Result<Self> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(CertificateDer::pem_slice_iter(trusted).flatten());
        #[expect(deprecated, reason = "the gateway has the same provider")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let builder = ClientConfig::builder_with_provider(provider);
        let builder = builder.with_safe_default_protocol_versions().map_err(io::Error::other)?;
        Ok(Self(builder.with_root_certificates(roots).with_no_client_auth()))
    }
}

pub fn is_true(setting: Option<String>) -> bool {
    setting.is_some_and(|it| ["1", "true", "on", "yes", "y"].contains(&&*it.to_ascii_lowercase()))
}

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let mut dialler = Dialler::new();
        dialler.enforce_http(false);
        dialler.set_nodelay(true);
        dialler.set_connect_timeout(Some(DIAL));
        let tls = HttpsConnectorBuilder::new().with_tls_config(self.0.clone());
        let tls = match is_true(options.get_config_value(&ClientConfigKey::AllowHttp)) {
            true => tls.https_or_http(),
            false => tls.https_only(),
        };
        let client = Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(Duration::from_secs(15))
            .build(tls.enable_http1().wrap_connector(dialler));
        Ok(HttpClient::new(Service(client)))
    }
}

#[async_trait::async_trait]
impl HttpService for Service {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let sending = Duration::from_secs(request.body().content_length() as u64 / SLOWEST);
        let late =
            |_| HttpError::new(HttpErrorKind::Timeout, io::Error::other("it gave no answer"));
        let call = async {
            let response = self.0.request(request).await.map_err(|cause| {
                let was_sent = !cause.is_connect();
                broken(
                    if was_sent { HttpErrorKind::Interrupted } else { HttpErrorKind::Connect },
                    &cause,
                )
            })?;
            let (head, body) = response.into_parts();
            let body = body.map_err(|cause| broken(HttpErrorKind::Interrupted, &cause));
            // Only an object's own bytes are streamed, and `Download` times those.
            let is_object = head.status.is_success() && head.headers.contains_key("last-modified");
            let body = match is_object {
                true => HttpResponseBody::new(body),
                false => body.collect().await?.to_bytes().into(),
            };
            Ok(HttpResponse::from_parts(head, body))
        };
        tokio::time::timeout(ANSWER + sending, call).await.map_err(late)?
    }
}

/// Only the innermost cause says what went wrong.
fn broken(kind: HttpErrorKind, cause: &(dyn Error + 'static)) -> HttpError {
    let innermost = std::iter::successors(Some(cause), |it| (*it).source()).last().unwrap_or(cause);
    HttpError::new(kind, io::Error::other(innermost.to_string()))
}
