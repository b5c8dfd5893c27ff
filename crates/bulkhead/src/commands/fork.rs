//! `bulkhead fork`.

use std::process::ExitCode;

use clap::Args;

use super::Action;
use crate::error::Error;
use crate::kept;
use crate::output::{say, shown};

/// Make a second sandbox with the grants and the files of the first
#[derive(Args)]
pub struct Fork {
    /// The sandbox
    name: String,
    /// A name for the new one
    new: String,
    /// Open a port of the new one on the host's loopback
    #[arg(long, value_name = "[HOSTPORT:]PORT")]
    publish: Vec<String>,
}

impl Action for Fork {
    fn run(self) -> Result<ExitCode, Error> {
        let read = |text: &String| {
            bulkhead_policy::publish(text)
                .map_err(|why| Error::new(format!("--publish: {}", shown(why))))
        };
        let publish = self.publish.iter().map(read).collect::<Result<Vec<_>, _>>()?;
        let (_, notes) = kept::named(&self.name)?.fork(&self.new, &publish)?;
        notes.iter().for_each(say);
        Ok(ExitCode::SUCCESS)
    }
}
