//! AWS Signature Version 4. A request that was signed with a handle is signed again with the value.
//!
//! The signature itself tells which handle was used, and how the client wrote the canonical request.

use data_encoding::HEXLOWER;
use hyper::header::AUTHORIZATION;
use hyper::http::request::Parts;
use percent_encoding::percent_decode_str;
use ring::{digest, hmac};

use super::swap::{edit_query, percent_encode, sensitive};

const ALGORITHM: &str = "AWS4-HMAC-SHA256";
const IN_QUERY: &str = "X-Amz-Signature";

/// What a request says about its signature.
pub struct Signed {
    /// `date/region/service/aws4_request`.
    scope: String,
    time: String,
    headers: String,
    signature: String,
    presigned: bool,
    /// The body's hash, or a word that stands for it. If it is missing, the body must be hashed.
    pub payload: Option<String>,
}

/// The ways in which services and clients differ.
#[derive(Clone, Copy)]
pub struct Style {
    /// All but S3 drop empty segments and encode the path a second time.
    encodes_path: bool,
    /// Some clients sign the query as they wrote it.
    encodes_query: bool,
}

impl Signed {
    pub fn read(head: &Parts) -> Option<Self> {
        let header = |name| Some(head.headers.get(name)?.to_str().ok()?.to_owned());
        let payload = header("x-amz-content-sha256");
        let scope = |credential: String| Some(credential.split_once('/')?.1.to_owned());
        let authorization = head.headers.get(AUTHORIZATION).and_then(|line| line.to_str().ok());
        if let Some(fields) = authorization.and_then(|line| line.strip_prefix(ALGORITHM)) {
            let field = |name| named(fields.split(','), name).map(str::to_owned);
            return Some(Self {
                scope: scope(field("Credential")?)?,
                time: header("x-amz-date")?,
                headers: field("SignedHeaders")?,
                signature: field("Signature")?,
                presigned: false,
                payload,
            });
        }
        let query = head.uri.query()?;
        let field = |name| {
            Some(
                percent_decode_str(named(query.split('&'), name)?).decode_utf8().ok()?.into_owned(),
            )
        };
        field("X-Amz-Algorithm").filter(|algorithm| algorithm == ALGORITHM)?;
        let scope = scope(field("X-Amz-Credential")?)?;
        let unsigned = scope.ends_with("/s3/aws4_request").then(|| "UNSIGNED-PAYLOAD".into());
        Some(Self {
            scope,
            time: field("X-Amz-Date")?,
            headers: field("X-Amz-SignedHeaders")?,
            signature: field(IN_QUERY)?,
            presigned: true,
            payload: payload.or(unsigned),
        })
    }

    pub fn hash(&mut self, body: &[u8]) {
        self.payload = Some(sha256(body));
    }

    /// Whether each piece of the body has a signature of its own, which we do not replace.
    pub fn signs_chunks(&self) -> bool {
        self.payload.as_ref().is_some_and(|payload| payload.starts_with("STREAMING-AWS4-"))
    }

    /// How the request was signed, if it was with `key`.
    pub fn made_with(&self, head: &Parts, key: &str) -> Option<Style> {
        let styles = [(true, true), (false, true), (true, false), (false, false)];
        let styles =
            styles.map(|(encodes_path, encodes_query)| Style { encodes_path, encodes_query });
        styles
            .into_iter()
            .find(|style| self.sign(head, key, *style).as_ref() == Some(&self.signature))
    }

    /// Replaces the signature with one by `key` over the head as it is now.
    pub fn sign_again(&self, head: &mut Parts, key: &str, style: Style) -> Option<()> {
        let signature = self.sign(head, key, style)?;
        if self.presigned {
            return edit_query(head, IN_QUERY, |_| signature.clone());
        }
        let line = head.headers.get_mut(AUTHORIZATION)?;
        *line = sensitive(line.to_str().ok()?.replace(&self.signature, &signature))?;
        Some(())
    }

    fn sign(&self, head: &Parts, key: &str, style: Style) -> Option<String> {
        let canonical = [
            head.method.as_str(),
            &canonical_path(head.uri.path(), style),
            &canonical_query(head.uri.query().unwrap_or_default(), style),
            &self.canonical_headers(head)?,
            &self.headers,
            self.payload.as_ref()?,
        ];
        let hash = sha256(canonical.join("\n").as_bytes());
        let text = [ALGORITHM, &self.time, &self.scope, &hash].join("\n");
        let mac = |key: Vec<u8>, part: &str| {
            hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), part.as_bytes()).as_ref().to_vec()
        };
        let parts: [&str; 4] = self.scope.split('/').collect::<Vec<_>>().try_into().ok()?;
        let key = parts.into_iter().fold(format!("AWS4{key}").into_bytes(), mac);
        Some(HEXLOWER.encode(&mac(key, &text)))
    }

    fn canonical_headers(&self, head: &Parts) -> Option<String> {
        let mut names: Vec<_> = self.headers.split(';').collect();
        // In order and each once, as the format demands. That also bounds the work.
        names.dedup();
        names.is_sorted().then_some(())?;
        let mut lines = String::new();
        for name in names {
            let values = head.headers.get_all(name).iter().map(|value| {
                let words = String::from_utf8_lossy(value.as_bytes());
                words.split_ascii_whitespace().collect::<Vec<_>>().join(" ")
            });
            let mut values: Vec<_> = values.collect();
            if name == "host" && values.is_empty() {
                values.push(head.uri.authority()?.to_string());
            }
            lines += &format!("{name}:{}\n", values.join(","));
        }
        Some(lines)
    }
}

fn named<'a>(items: impl Iterator<Item = &'a str>, name: &str) -> Option<&'a str> {
    items.filter_map(|item| item.trim().split_once('=')).find(|it| it.0 == name).map(|it| it.1)
}

fn canonical_path(path: &str, style: Style) -> String {
    if !style.encodes_path {
        return path.to_owned();
    }
    let segments = path.split('/').filter(|segment| !segment.is_empty());
    let encoded: String =
        segments.map(|it| format!("/{}", percent_encode(it.as_bytes()))).collect();
    encoded + if path.ends_with('/') { "/" } else { "" }
}

fn canonical_query(query: &str, style: Style) -> String {
    let normal = |text: &str| match style.encodes_query {
        true => percent_encode(&percent_decode_str(&text.replace('+', " ")).collect::<Vec<_>>()),
        false => text.to_owned(),
    };
    let items = query.split('&').filter(|item| !item.is_empty());
    let pairs = items.map(|item| item.split_once('=').unwrap_or((item, "")));
    let pairs = pairs.filter(|(name, _)| *name != IN_QUERY);
    let mut pairs: Vec<_> = pairs.map(|(name, value)| (normal(name), normal(value))).collect();
    pairs.sort();
    pairs.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join("&")
}

fn sha256(bytes: &[u8]) -> String {
    HEXLOWER.encode(digest::digest(&digest::SHA256, bytes).as_ref())
}
