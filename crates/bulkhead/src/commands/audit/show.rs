//! `bulkhead audit show`.

use std::io::{self, BufWriter, Write};
use std::time::Duration;

use bulkhead_audit::{Entry, Reader};
use bulkhead_plan::host::{Host, HostRule};
use bulkhead_plan::text::ascii_json;
use clap::Args;
use serde_json::Value;

use super::table;
use crate::error::Error;

const POLL: Duration = Duration::from_millis(100);
const KINDS: [&str; 18] = [
    "start",
    "command",
    "nested",
    "tool",
    "exit",
    "lookup",
    "connect",
    "address",
    "server_name",
    "request",
    "body",
    "secret",
    "change",
    "datagram",
    "publish",
    "close",
    "lost",
    "suppressed",
];

/// Print the events of the sandboxes with a name, oldest first
#[derive(Args)]
pub struct Show {
    /// The sandbox's name, or a log's id or path (default: the newest log)
    name: Option<String>,
    /// Print one JSON event a line, and all of them
    #[arg(long)]
    json: bool,
    /// Only what was refused
    #[arg(long)]
    denied: bool,
    /// Only events of these kinds
    #[arg(long, value_delimiter = ',', value_parser = KINDS, ignore_case = true)]
    kind: Vec<String>,
    /// Only events about this host or *.wildcard, and port if one is given
    #[arg(long, value_name = "HOST[:PORT]")]
    host: Vec<HostRule>,
    /// Go on printing until the sandbox ends
    #[arg(long, short)]
    follow: bool,
}

impl Show {
    pub fn run(self) -> Result<(), Error> {
        let logs = match &self.name {
            Some(name) => super::named(name)?,
            None => {
                vec![super::all()?.pop().ok_or_else(|| Error::new("there is no audit log yet"))?]
            }
        };
        let mut out = BufWriter::new(io::stdout().lock());
        for (index, log) in logs.iter().enumerate() {
            match self.print(log, self.follow && index + 1 == logs.len(), &mut out) {
                Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => break,
                printed => printed.map_err(|cause| Error::io("show", &log.path, cause))?,
            }
        }
        Ok(())
    }

    fn print(&self, log: &Entry, follow: bool, out: &mut impl Write) -> io::Result<()> {
        let mut reader = Reader::open(&log.path)?;
        loop {
            let goes_on = follow && log.is_running();
            while let Some((line, record)) = reader.record()? {
                match self.json {
                    _ if !self.wants(&record) => {}
                    true => writeln!(out, "{}", ascii_json(line.replace('\r', "")))?,
                    false if self.kind.is_empty() && table::is_routine(&record) => {}
                    false => writeln!(out, "{}", table::row(&record))?,
                }
            }
            out.flush()?;
            if !goes_on {
                return Ok(());
            }
            std::thread::sleep(POLL);
        }
    }

    fn wants(&self, record: &Value) -> bool {
        let kind = record["kind"].as_str().unwrap_or_default();
        let host = record["host"].as_str().and_then(|host| host.parse::<Host>().ok());
        let port = record["port"].as_u64().and_then(|port| u16::try_from(port).ok());
        let matches = |rule: &HostRule| match (&host, port) {
            (Some(host), Some(port)) => rule.denies(host, port),
            (Some(host), None) => rule.pattern.covers(host),
            _ => false,
        };
        (!self.denied
            || record["decision"]["allowed"] == false
            || ["suppressed", "lost"].contains(&kind))
            && (self.kind.is_empty()
                || self.kind.iter().any(|wanted| wanted.eq_ignore_ascii_case(kind)))
            && (self.host.is_empty() || self.host.iter().any(matches))
    }
}
