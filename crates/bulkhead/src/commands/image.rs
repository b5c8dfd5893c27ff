//! `bulkhead image`.

mod build;
mod progress;

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use bulkhead_plan::{Plan, Profile};
use bulkhead_runtime::Home;
use bulkhead_runtime::image::{self, Image, Limits, Listed, Reference};
use clap::{Args, Subcommand};
use serde_json::json;

use self::progress::Meter;
use super::Action;
use crate::error::Error;
use crate::output::{self, shown};
use crate::show;

/// Pull, import, build, list and remove container images
#[derive(Args)]
pub struct Images {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(Subcommand)]
enum Verb {
    /// Store what a name now stands for in its registry, and print its id
    Pull {
        /// Such as python:3.12-slim, or ghcr.io/owner/image@sha256:...
        #[arg(value_name = "REF")]
        name: String,
        /// Also trust the certificate authorities in a PEM file
        #[arg(long, value_name = "FILE")]
        ca: Vec<PathBuf>,
        /// The proxy to go through: env (HTTPS_PROXY and its like) or none
        #[arg(long, value_parser = ["env", "none"], default_value = "env", ignore_case = true)]
        proxy: String,
        #[command(flatten)]
        bounds: Bounds,
    },
    /// Store an OCI layout, a `docker save` archive or an archive of a root filesystem
    Import {
        /// A folder or an archive, which may be gzip or zstd; `-` is stdin
        path: PathBuf,
        /// What to call the image
        name: String,
        /// Which of several images to take, by its name or tag in the source
        #[arg(long, value_name = "NAME")]
        select: Option<String>,
        #[command(flatten)]
        bounds: Bounds,
    },
    Build(build::Build),
    /// List the stored images
    Ls {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Remove names, and then what nothing uses. A sandbox keeps the image that it has
    Rm {
        /// A name, or an id for all of an image's names
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
    /// Remove what no name or sandbox uses, and unfinished downloads
    Prune,
}

#[derive(Args)]
struct Bounds {
    /// Refuse an image that unpacks to more than this [default: 64G]
    #[arg(long, value_name = "SIZE")]
    max_size: Option<String>,
    /// Refuse an image with more files than this
    #[arg(long, value_name = "COUNT", default_value_t = Limits::default().files)]
    max_files: u64,
}

impl Bounds {
    fn limits(&self) -> Result<Limits, Error> {
        let mut limits = Limits::default();
        limits.files = self.max_files;
        if let Some(size) = &self.max_size {
            let size = bulkhead_policy::size(size);
            limits.bytes =
                size.map_err(|why| Error::new(format!("--max-size: {why}")))?.unwrap_or(u64::MAX);
        }
        Ok(limits)
    }
}

impl Action for Images {
    fn run(self) -> Result<ExitCode, Error> {
        let home = home()?;
        let store = home.images();
        match self.verb {
            Verb::Pull { name, ca, proxy, bounds } => {
                let mut plan = Plan::new(Profile::default());
                plan.network.ca = ca;
                plan.network.ignore_proxy = proxy.eq_ignore_ascii_case("none");
                let (name, meter) = (name.parse()?, Meter::default());
                let image =
                    image::pull(&name, &plan, &home, bounds.limits()?, &|it| meter.show(it))?;
                drop(meter);
                output::print(image.id())?;
            }
            Verb::Import { path, name, select, bounds } => {
                let (name, source): (Reference, _) = (name.parse()?, open(&path)?);
                let image = store.import(source, &name, select.as_deref(), bounds.limits()?);
                let failed = |cause| Error::new(format!("cannot import {}: {cause}", shown(&path)));
                output::print(image.map_err(failed)?.id())?;
            }
            Verb::Build(build) => return build.run(&home),
            Verb::Ls { json: true } => {
                output::print_json(&json!({"version": 1, "images": store.list()?}))?;
            }
            Verb::Ls { json: false } => list(&store.list()?)?,
            Verb::Rm { names } => names.iter().try_for_each(|name| store.remove(name).map(drop))?,
            Verb::Prune if store.prune()? => {}
            Verb::Prune => output::say("an image is being added; unused files go when that ends"),
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Finds or pulls the plan's image, and names it in the plan by its id. It stays stored for as
/// long as the result lives.
pub fn settle(plan: &mut Plan) -> Result<Option<Image>, Error> {
    if plan.image.is_none() {
        return Ok(None);
    }
    let meter = Meter::default();
    let image = image::resolve(plan, &home()?, &|progress| meter.show(progress))?;
    plan.image = image.as_ref().map(|image| image.id().to_string());
    Ok(image)
}

fn home() -> Result<Home, Error> {
    Home::find().ok_or_else(|| Error::new("there is no home for images; set BULKHEAD_HOME"))
}

fn open(path: &Path) -> Result<File, Error> {
    let stdin = || io::stdin().as_fd().try_clone_to_owned().map(File::from);
    let file = if path == Path::new("-") { stdin() } else { File::open(path) };
    file.map_err(|cause| Error::io("import", path, cause))
}

fn list(images: &[Listed]) -> Result<(), Error> {
    let name = |image: &Listed| shown(image.name.as_deref().unwrap_or("(removed)"));
    let width = images.iter().map(|image| name(image).len()).fold(4, usize::max);
    let line = |name: &str, id: &str, size: &str, held_by: &str| {
        output::print(format!("{name:width$}  {id:12}  {size:>8}  {held_by}").trim_end())
    };
    line("NAME", "ID", "SIZE", "HELD BY")?;
    images.iter().try_for_each(|image| {
        let size = show::size(image.size_bytes);
        line(&name(image), image.id.short(), &size, &shown(image.held_by.join(", ")))
    })
}
