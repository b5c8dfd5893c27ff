//! Objects of any size, with one part in memory at a time.

use std::io::{self, Read, Write};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use object_store::{MultipartUpload, ObjectStoreExt};
use tokio::runtime::Handle;
use tokio::sync::mpsc;

use super::{Bucket, failure, wait};

/// S3 takes 10,000 parts, and some stores want all but the last to be of one size.
const PART: usize = 8 << 20;
/// For a download's next bytes.
const PATIENCE: Duration = Duration::from_secs(30);

/// An object that is being written. It exists only once it is [finished](Upload::finish).
#[derive(Debug)]
pub struct Upload {
    bucket: Bucket,
    name: String,
    part: Vec<u8>,
    parts: Option<Box<dyn MultipartUpload>>,
}

impl Upload {
    pub(super) fn new(bucket: Bucket, name: &str) -> Self {
        Self { bucket, name: name.into(), part: Vec::new(), parts: None }
    }

    fn send_part(&mut self) -> io::Result<()> {
        let begin = |store: std::sync::Arc<object_store::aws::AmazonS3>, path| async move {
            store.put_multipart(&path).await
        };
        let parts = self.parts.take().map_or_else(|| self.bucket.call(&self.name, begin), Ok)?;
        let sending = self.parts.insert(parts).put_part(std::mem::take(&mut self.part).into());
        wait(&self.bucket.runtime, sending)?.map_err(failure)
    }

    /// Makes the object, in place of any with its name.
    pub fn finish(mut self) -> io::Result<()> {
        if self.parts.is_some() {
            self.send_part()?;
        }
        let Some(mut parts) = self.parts.take() else {
            return self.bucket.put(&self.name, std::mem::take(&mut self.part), true);
        };
        let (done, parts) = wait(&self.bucket.runtime, async { (parts.complete().await, parts) })?;
        self.parts = done.is_err().then_some(parts);
        done.map(drop).map_err(failure)
    }
}

impl Write for Upload {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.part.len() == PART && !bytes.is_empty() {
            self.send_part()?;
        }
        let count = bytes.len().min(PART - self.part.len());
        self.part.extend_from_slice(&bytes[..count]);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        if let Some(mut parts) = self.parts.take() {
            self.bucket.runtime.spawn(async move { parts.abort().await });
        }
    }
}

/// Bytes that arrive, for a thread that may block.
#[derive(Debug)]
pub struct Download {
    /// The last is `None`, so that a stream which was cut does not read as one that has ended.
    chunks: mpsc::Receiver<io::Result<Option<Bytes>>>,
    chunk: Option<Bytes>,
}

impl Download {
    /// Reads `stream` on the runtime.
    pub fn of(
        stream: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
        runtime: &Handle,
    ) -> Self {
        let (sender, chunks) = mpsc::channel(4);
        runtime.spawn(async move {
            let mut stream = std::pin::pin!(stream);
            loop {
                let next = match tokio::time::timeout(PATIENCE, stream.next()).await {
                    Ok(next) => next.transpose(),
                    Err(_) => Err(io::Error::other("the download has stalled")),
                };
                let goes_on = matches!(next, Ok(Some(_)));
                if sender.send(next).await.is_err() || !goes_on {
                    break;
                }
            }
        });
        Self { chunks, chunk: Some(Bytes::new()) }
    }
}

impl Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.chunk.as_ref().is_some_and(Bytes::is_empty) {
            let cut = || Err(io::Error::other("the download was cut"));
            self.chunk = self.chunks.blocking_recv().unwrap_or_else(cut)?;
        }
        let Some(chunk) = &mut self.chunk else { return Ok(0) };
        (&*chunk.split_to(chunk.len().min(buffer.len()))).read(buffer)
    }
}
