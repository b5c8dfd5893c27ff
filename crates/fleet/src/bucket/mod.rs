//! An S3-compatible bucket. Its calls block, so that archives can be written to it and read from it
//! as to a file.

mod http;
mod seal;
mod stream;

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::TryStreamExt;
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey as Setting};
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt, PutMode, RetryConfig};
use tokio::runtime::Handle;

pub use self::seal::{Opened, Seal, Sealed};
pub use self::stream::{Download, Upload};

/// The objects beneath one prefix.
#[derive(Clone)]
pub struct Bucket {
    store: Arc<AmazonS3>,
    prefix: Path,
    runtime: Handle,
}

impl std::fmt::Debug for Bucket {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{}/{}", self.store, self.prefix)
    }
}

impl Bucket {
    /// The bucket at `s3://BUCKET[/PREFIX]`, with the settings among the `AWS_` `variables`. It
    /// trusts the authorities in the PEM text `trusted`. Nothing is sent yet.
    pub fn open(
        url: &str,
        variables: impl IntoIterator<Item = (String, String)>,
        trusted: &[u8],
        runtime: Handle,
    ) -> io::Result<Self> {
        let malformed = || io::Error::other("write the store as s3://BUCKET or s3://BUCKET/PREFIX");
        let rest = url.trim().strip_prefix("s3://").ok_or_else(malformed)?;
        let (name, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        let is_plain = |it: char| it.is_ascii_alphanumeric() || ".-_".contains(it);
        let prefix = Path::parse(prefix).ok().filter(|_| !name.is_empty());
        let prefix = prefix.filter(|_| name.chars().all(is_plain)).ok_or_else(malformed)?;

        let mut builder = AmazonS3Builder::new();
        for (name, value) in variables {
            // A value that `kubectl create secret --from-file` has read ends in a newline.
            let (setting, value) = (name.to_ascii_lowercase().parse(), value.trim());
            if let (true, Ok(setting)) = (name.starts_with("AWS_") && !value.is_empty(), setting) {
                builder = builder.with_config(setting, value);
            }
        }
        check(&builder)?;
        // Callers try again later, or tell their clients to.
        let retry_timeout = Duration::from_secs(15);
        let builder = builder
            .with_bucket_name(name)
            .with_retry(RetryConfig { max_retries: 3, retry_timeout, ..Default::default() })
            .with_http_connector(http::Connector::new(trusted)?);
        Ok(Self { store: builder.build().map_err(failure)?.into(), prefix, runtime })
    }

    fn path(&self, name: &str) -> Path {
        self.prefix.parts().chain(name.split('/').map(Into::into)).collect()
    }

    fn call<T: Send + 'static, F>(
        &self,
        name: &str,
        work: impl FnOnce(Arc<AmazonS3>, Path) -> F,
    ) -> io::Result<T>
    where
        F: Future<Output = object_store::Result<T>> + Send + 'static,
    {
        wait(&self.runtime, work(self.store.clone(), self.path(name)))?.map_err(failure)
    }

    /// Writes a small object. Unless it may `replace` one, that is an [`ErrorKind::AlreadyExists`].
    pub fn put(&self, name: &str, bytes: Vec<u8>, replace: bool) -> io::Result<()> {
        let mode = if replace { PutMode::Overwrite } else { PutMode::Create };
        let put = self.call(name, |store, path| async move {
            store.put_opts(&path, Bytes::from(bytes).into(), mode.into()).await
        });
        put.map(drop)
    }

    /// Begins an object of any size.
    pub fn upload(&self, name: &str) -> Upload {
        Upload::new(self.clone(), name)
    }

    /// An object's bytes. One that is not there is an [`ErrorKind::NotFound`].
    pub fn download(&self, name: &str) -> io::Result<Download> {
        let found = self.call(name, |store, path| async move { store.get(&path).await })?;
        Ok(Download::of(found.into_stream().map_err(failure), &self.runtime))
    }

    /// The names of the objects beneath `folder`, relative to it.
    pub fn list(&self, folder: &str) -> io::Result<Vec<String>> {
        self.call(folder, |store, path| async move {
            let start = path.as_ref().len() + 1;
            let name =
                |it: object_store::ObjectMeta| Some(it.location.as_ref().get(start..)?.into());
            store
                .list(Some(&path))
                .try_filter_map(|it| async move { Ok(name(it)) })
                .try_collect()
                .await
        })
    }

    /// Removes an object, if there is one.
    pub fn delete(&self, name: &str) -> io::Result<()> {
        match self.call(name, |store, path| async move { store.delete(&path).await }) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            deleted => deleted,
        }
    }
}

/// Without credentials, the client would ask the cloud's metadata address for the node's own.
fn check(builder: &AmazonS3Builder) -> io::Result<()> {
    let sources: [&[Setting]; 4] = [
        &[Setting::AccessKeyId, Setting::SecretAccessKey],
        &[Setting::WebIdentityTokenFile, Setting::RoleArn],
        &[Setting::ContainerCredentialsRelativeUri],
        &[Setting::ContainerCredentialsFullUri, Setting::ContainerAuthorizationTokenFile],
    ];
    let get = |setting: &Setting| builder.get_config_value(setting);
    if !sources.iter().any(|source| source.iter().all(|it| get(it).is_some())) {
        return Err(io::Error::other(
            "it has no credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or give the \
             pod a web identity or container credentials",
        ));
    }
    let allows_http = get(&Setting::Client(object_store::ClientConfigKey::AllowHttp));
    match get(&Setting::S3Endpoint).or(get(&Setting::Endpoint)) {
        Some(url) if url.starts_with("http://") && !http::is_true(allows_http) => Err(
            io::Error::other("AWS_ENDPOINT is plain HTTP; use https, or set AWS_ALLOW_HTTP=true"),
        ),
        Some(url) if url.parse().is_ok_and(|it: hyper::Uri| it.scheme().is_some()) => Ok(()),
        Some(_) => Err(io::Error::other("write AWS_ENDPOINT as https://HOST[:PORT]")),
        None => Ok(()),
    }
}

/// Runs `work` on the runtime, for a thread that may block. It fails once the runtime has stopped.
pub fn wait<T: Send + 'static>(
    runtime: &Handle,
    work: impl Future<Output = T> + Send + 'static,
) -> io::Result<T> {
    runtime.block_on(runtime.spawn(work)).map_err(|_| io::Error::other("the server is stopping"))
}

fn failure(error: object_store::Error) -> io::Error {
    let kind = match error {
        object_store::Error::NotFound { .. } => ErrorKind::NotFound,
        object_store::Error::AlreadyExists { .. } => ErrorKind::AlreadyExists,
        _ => ErrorKind::Other,
    };
    io::Error::new(kind, error)
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEYS: &str = "AWS_ACCESS_KEY_ID=a AWS_SECRET_ACCESS_KEY=b";

    fn open(url: &str, variables: &str) -> Result<Bucket, String> {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        let pairs = variables.split(' ').filter_map(|it| it.split_once('='));
        let pairs = pairs.map(|(name, value)| (name.into(), value.into()));
        Bucket::open(url, pairs, b"", runtime.handle().clone()).map_err(|it| it.to_string())
    }

    #[test]
    fn it_needs_a_whole_source_of_credentials() {
        for lacking in [
            "",
            "AWS_ACCESS_KEY_ID= AWS_SECRET_ACCESS_KEY=\n",
            "ACCESS_KEY_ID=a SECRET_ACCESS_KEY=b",
            "AWS_WEB_IDENTITY_TOKEN_FILE=/token",
            "AWS_CONTAINER_CREDENTIALS_FULL_URI=http://127.0.0.1:1",
        ] {
            assert!(open("s3://b", lacking).unwrap_err().contains("no credentials"), "{lacking}");
        }
        open("s3://b", KEYS).unwrap();
        open("s3://b", "AWS_WEB_IDENTITY_TOKEN_FILE=/token AWS_ROLE_ARN=role").unwrap();
    }

    #[test]
    fn addresses_are_checked() {
        for url in ["b", "s3://", "s3:///p", "https://b", "s3://a b", "s3://b/../p", "s3://b/p//q"]
        {
            assert!(open(url, KEYS).unwrap_err().contains("s3://BUCKET"), "{url}");
        }
        assert_eq!(open("s3://b/p/q/", KEYS).unwrap().path("x/y").as_ref(), "p/q/x/y");
        assert_eq!(open("s3://b", KEYS).unwrap().path("x/y").as_ref(), "x/y");

        let at = |endpoint| open("s3://b", &format!("{KEYS} AWS_ENDPOINT={endpoint}"));
        assert!(at("http://127.0.0.1:1").unwrap_err().contains("AWS_ALLOW_HTTP"));
        assert!(at("127.0.0.1:1").unwrap_err().contains("https://HOST"));
        at("http://127.0.0.1:1 AWS_ALLOW_HTTP=True\r\n").unwrap();
    }
}
