//! `/files`: uploads and downloads, which stream.

use std::io::{Seek, SeekFrom, Write};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::task::{Poll, ready};

use axum::body::Body;
use axum::extract::State;
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use bytes::{Buf, Bytes};
use flate2::write::MultiGzDecoder;
use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

use super::entries::{MAX_METADATA, Metadata, set_metadata};
use super::input;
use super::signature::Target;
use crate::error::{Error, Kind, Result, quoted};
use crate::http::{Json, Query, Shared, body_chunks};
use crate::manager::Access;

/// What a form's reader may hold that is not a file's contents.
const MAX_HELD: usize = 8 << 20;
const MAX_FILES: usize = 10_000;
const CHUNK: usize = 256 << 10;

type Chunks = BoxStream<'static, Result<Bytes>>;

pub async fn download(
    State(manager): State<Shared>,
    Query(target): Query<Target>,
    parts: Parts,
) -> Result<Response> {
    let access = target.access(&manager, &parts, "read").await?;
    let path = target.path.unwrap_or_default();
    let (mut file, size) = access.open_file(&path).await?;
    let asked = input::text(&parts.headers, "range").and_then(|text| range(text, size));
    let (status, part) = match &asked {
        None => (StatusCode::OK, None),
        Some(Range { start, end }) if start < end => {
            (StatusCode::PARTIAL_CONTENT, Some(format!("bytes {start}-{}/{size}", end - 1)))
        }
        Some(_) => (StatusCode::RANGE_NOT_SATISFIABLE, Some(format!("bytes */{size}"))),
    };
    let range = asked.unwrap_or(0..size);
    let count = range.end.saturating_sub(range.start);
    let start = file.seek(SeekFrom::Start(range.start.min(size)));
    start.map_err(|cause| Error::of_file("read", &path, &cause))?;
    let length = [(header::CONTENT_LENGTH, count.to_string())];
    let headers = [(header::CONTENT_TYPE, media_type(&path)), (header::ACCEPT_RANGES, "bytes")];
    let name = percent_encoding::utf8_percent_encode(
        path.rsplit('/').next().unwrap_or_default(),
        percent_encoding::NON_ALPHANUMERIC,
    );
    let name = [(header::CONTENT_DISPOSITION, format!("inline; filename*=UTF-8''{name}"))];
    let part = part.map(|it| [(header::CONTENT_RANGE, it)]);
    let body = Body::from_stream(access.contents(file, count));
    Ok((status, headers, length, name, part, body).into_response())
}

/// One range of bytes. For any other, the whole file is the answer.
fn range(text: &str, size: u64) -> Option<Range<u64>> {
    match text.strip_prefix("bytes=")?.split_once('-')? {
        ("", count) => Some(size.saturating_sub(count.parse().ok()?)..size),
        (first, "") => Some(first.parse().ok()?..size),
        (first, last) => {
            Some(first.parse().ok()?..last.parse::<u64>().ok()?.saturating_add(1).min(size))
        }
    }
}

/// This may be the dashboard's origin, so none is a type that a browser runs.
fn media_type(path: &str) -> &'static str {
    match &*path.rsplit('.').next().unwrap_or_default().to_ascii_lowercase() {
        "png" => "image/png",
        "jpg" | "jpeg" => "image/jpeg",
        "gif" => "image/gif",
        "webp" => "image/webp",
        "mp4" => "video/mp4",
        "txt" | "log" => "text/plain; charset=utf-8",
        _ => "application/octet-stream",
    }
}

pub async fn upload(
    State(manager): State<Shared>,
    Query(target): Query<Target>,
    parts: Parts,
    body: Body,
) -> Result<Json<Vec<Value>>> {
    let access = target.access(&manager, &parts, "write").await?;
    let (path, metadata) = (target.path.filter(|it| !it.is_empty()), metadata(&parts.headers)?);
    let body = body_chunks(body, &access.caller).boxed();
    let body = match input::text(&parts.headers, "content-encoding").unwrap_or("identity") {
        "identity" => body,
        "gzip" => gunzip(body).boxed(),
        other => Kind::BadRequest.fail(format!("{} is not gzip or identity", quoted(other)))?,
    };
    let kind = input::text(&parts.headers, "content-type").unwrap_or_default();
    Ok(Json(match (multer::parse_boundary(kind), path) {
        (Ok(boundary), path) => write_form(&access, path, &metadata, body, boundary).await?,
        (_, Some(path)) => vec![write(&access, &path, &metadata, body).await?],
        (_, None) => Kind::BadRequest.fail("an upload that is not a form needs a `path`")?,
    }))
}

fn broken(cause: impl std::fmt::Display) -> Error {
    Kind::BadRequest.because(format!("cannot read the upload: {}", quoted(&cause.to_string())))
}

fn of_form(error: multer::Error) -> Error {
    match error {
        multer::Error::StreamReadFailed(cause) => cause.downcast().map_or_else(broken, |it| *it),
        other => broken(other),
    }
}

fn metadata(headers: &HeaderMap) -> Result<Metadata> {
    let pairs = headers.iter().filter_map(|(name, value)| {
        let key = name.as_str().strip_prefix("x-metadata-").filter(|it| !it.is_empty())?;
        Some((key.to_owned(), String::from_utf8_lossy(value.as_bytes()).into_owned()))
    });
    let all = Metadata::from_iter(pairs);
    match all.iter().map(|(key, value)| key.len() + value.len() + 32).sum() {
        ..=MAX_METADATA => Ok(all),
        _ => Kind::BadRequest.fail(format!("a file may have {MAX_METADATA} bytes of metadata")),
    }
}

async fn write(
    access: &Access,
    path: &str,
    metadata: &Metadata,
    contents: impl Stream<Item = Result<Bytes>>,
) -> Result<Value> {
    let entry = access.upload_and(path, contents, |file| set_metadata(file, metadata)).await?;
    Ok(json!({"name": entry.name, "path": entry.path, "type": "file", "metadata": metadata}))
}

async fn write_form(
    access: &Access,
    path: Option<String>,
    metadata: &Metadata,
    body: Chunks,
    boundary: String,
) -> Result<Vec<Value>> {
    let pace = Pace::default();
    let (mut form, mut written) = (multer::Multipart::new(pace.feed(body), boundary), Vec::new());
    while let Some(field) = form.next_field().await.map_err(of_form)? {
        pace.advance();
        if field.name() != Some("file") {
            continue;
        }
        if written.len() >= if path.is_some() { 1 } else { MAX_FILES } {
            return Kind::BadRequest
                .fail(format!("a form may have {MAX_FILES} files, or one with a `path`"));
        }
        let name = path.as_deref().or(field.file_name()).map(str::to_owned);
        let name =
            name.ok_or_else(|| Kind::BadRequest.because("a file in the form has no name"))?;
        let contents = field.map_err(of_form).inspect(|_| pace.advance());
        written.push(write(access, &name, metadata, contents).await?);
    }
    Ok(written)
}

/// A form's reader takes all that is ready and keeps it, without a limit. This gives it one chunk
/// at a time, and only when it has nothing left to hand out.
#[derive(Default)]
struct Pace {
    has_enough: AtomicBool,
    /// The bytes that it has taken since it last handed something out.
    held: AtomicUsize,
}

impl Pace {
    fn advance(&self) {
        self.has_enough.store(true, Relaxed);
        self.held.store(0, Relaxed);
    }

    fn feed(&self, mut body: Chunks) -> impl Stream<Item = Result<Bytes>> {
        stream::poll_fn(move |cx| {
            if self.has_enough.swap(false, Relaxed) {
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            let chunk = ready!(body.poll_next_unpin(cx)?);
            self.has_enough.store(true, Relaxed);
            Poll::Ready(chunk.map(|chunk| match self.held.fetch_add(chunk.len(), Relaxed) {
                ..MAX_HELD => Ok(chunk),
                _ => Kind::TooLarge.fail("the form has too much that is not a file"),
            }))
        })
    }
}

/// No chunk is much larger than [`CHUNK`], however well it was compressed.
fn gunzip(body: Chunks) -> impl Stream<Item = Result<Bytes>> {
    let state = Some((body, Bytes::new(), MultiGzDecoder::new(Vec::new())));
    stream::try_unfold(state, |state| async move {
        let Some((mut body, mut packed, mut decoder)) = state else { return Ok(None) };
        if packed.is_empty() {
            match body.try_next().await? {
                Some(more) => packed = more,
                None => return Ok(Some((decoder.finish().map_err(broken)?.into(), None))),
            }
        }
        while !packed.is_empty() && decoder.get_ref().len() < CHUNK {
            match decoder.write(&packed).map_err(broken)? {
                0 => return Err(broken("it is not gzip")),
                count => packed.advance(count),
            }
        }
        let plain = std::mem::take(decoder.get_mut());
        Ok(Some((plain.into(), Some((body, packed, decoder)))))
    })
}
