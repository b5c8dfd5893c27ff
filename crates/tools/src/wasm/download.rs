//! Gets the pinned packages from PyPI and npm, or from the mirrors that pip and npm are set to use.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::{env, fs};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bulkhead_gateway::{Caller, Client};
use bulkhead_runtime::SYSTEM_BUNDLES;
use http::Request;
use http::header::{ACCEPT, AUTHORIZATION, LOCATION, USER_AGENT};
use percent_encoding::percent_decode_str;
use url::Url;

use super::cache::sha256;
use crate::error::{Error, Result, Step, refused, shown};

const MAX_REDIRECTS: usize = 8;
const MAX_INDEX_BYTES: u64 = 16 << 20;

/// One file of a registry's, which is used only if it has this hash.
pub struct Pin {
    project: &'static str,
    pub file: &'static str,
    pub sha256: &'static str,
    bytes: u64,
}

/// The Bytecode Alliance's build of CPython for WASI, and the tool that pre-initialises it.
pub const COMPONENTIZE_PY: Pin = match cfg!(target_arch = "aarch64") {
    true => Pin {
        project: "componentize-py",
        file: "componentize_py-0.25.1-cp39-abi3-manylinux_2_28_aarch64.whl",
        sha256: "7b6a87c520358166843af0daa86d2312d7af4cbcbbf1e598951085cf7f2991ca",
        bytes: 17_143_402,
    },
    false => Pin {
        project: "componentize-py",
        file: "componentize_py-0.25.1-cp39-abi3-manylinux_2_28_x86_64.whl",
        sha256: "8623cd8cab8453cb0cd8bf03f3c7103420d06f2f3d360186a280a70a1ca5e89f",
        bytes: 17_122_694,
    },
};

/// Vercel's build of QuickJS-NG for WASI.
pub const QUICKJS_WASI: Pin = Pin {
    project: "quickjs-wasi",
    file: "quickjs-wasi-3.7.1.tgz",
    sha256: "8c3aaf3e2ec0caaa6c025631dbb1454217454ce82ec5b196520adc00ddfb9156",
    bytes: 577_027,
};

impl Pin {
    /// Its bytes, from a folder that holds it.
    pub fn read(&self, folder: &Path) -> Result<Vec<u8>> {
        let path = folder.join(self.file);
        let mut bytes = Vec::new();
        let file = fs::File::open(&path);
        file.and_then(|it| it.take(self.bytes + 1).read_to_end(&mut bytes))
            .step_on("read", &path)?;
        self.checked(bytes, &path.to_string_lossy())
    }

    /// Its bytes, from its registry.
    pub fn download(&self, progress: &dyn Fn(&str)) -> Result<Vec<u8>> {
        let client = client()?;
        let url = if self.file.ends_with(".whl") { self.on_pypi(&client)? } else { self.on_npm()? };
        progress(&format!(
            "downloading {} ({:.1} MB) from {}",
            self.file,
            self.bytes as f64 / 1e6,
            site(&url)
        ));
        self.checked(get(&client, url.clone(), self.bytes + 1)?.1, &site(&url))
    }

    fn checked(&self, bytes: Vec<u8>, source: &str) -> Result<Vec<u8>> {
        match sha256(&bytes) {
            found if found == self.sha256 => Ok(bytes),
            found => refused(format!(
                "{} from {} has the SHA-256 {found}, and not the pinned {}; nothing was installed",
                self.file,
                shown(source),
                self.sha256
            )),
        }
    }

    fn on_pypi(&self, client: &Client) -> Result<Url> {
        let config =
            variable(&["XDG_CONFIG_HOME"]).map(PathBuf::from).or_else(|| in_home(".config"));
        let files = [
            variable(&["PIP_CONFIG_FILE"]).map(PathBuf::from),
            config.map(|folder| folder.join("pip/pip.conf")),
            in_home(".pip/pip.conf"),
            Some("/etc/pip.conf".into()),
        ];
        let index = variable(&["PIP_INDEX_URL", "UV_DEFAULT_INDEX", "UV_INDEX_URL"])
            .or_else(|| setting(&files, &["index-url", "index_url"]));
        let index = beneath(
            index.as_deref().unwrap_or("https://pypi.org/simple"),
            &format!("{}/", self.project),
        )?;
        let (page_url, page) = get(client, index, MAX_INDEX_BYTES)?;
        let page = String::from_utf8_lossy(&page);
        let links = page.split("href=").skip(1).filter_map(|rest| rest.split(['"', '\'']).nth(1));
        let mut urls = links.filter_map(|link| page_url.join(&link.replace("&amp;", "&")).ok());
        let url = urls.find(|url| url.path().ends_with(self.file));
        url.ok_or_else(|| {
            Error::Refused(format!("{} does not list {}", site(&page_url), self.file))
        })
    }

    fn on_npm(&self) -> Result<Url> {
        let own = variable(&["npm_config_userconfig", "NPM_CONFIG_USERCONFIG"]).map(PathBuf::from);
        let registry = variable(&["npm_config_registry", "NPM_CONFIG_REGISTRY"]).or_else(|| {
            setting(&[own, in_home(".npmrc"), Some("/etc/npmrc".into())], &["registry"])
        });
        let registry = registry.as_deref().unwrap_or("https://registry.npmjs.org");
        beneath(registry, &format!("{}/-/{}", self.project, self.file))
    }
}

fn client() -> Result<Client> {
    let mut caller = Caller::new(&|name| env::var_os(name));
    caller.system_roots = SYSTEM_BUNDLES.map(Into::into).into();
    Ok(Client::new(caller, true).map_err(bulkhead_runtime::Error::from)?)
}

fn variable(names: &[&str]) -> Option<String> {
    names.iter().find_map(|name| env::var(name).ok().filter(|value| !value.is_empty()))
}

fn in_home(path: &str) -> Option<PathBuf> {
    Some(Path::new(&variable(&["HOME"])?).join(path))
}

/// The value of a key in the first of some INI files that has it.
fn setting(files: &[Option<PathBuf>], keys: &[&str]) -> Option<String> {
    files.iter().flatten().find_map(|file| {
        let text = fs::read_to_string(file).ok()?;
        let mut pairs =
            text.trim_start_matches('\u{feff}').lines().filter_map(|it| it.split_once(['=', ':']));
        let (_, value) =
            pairs.find(|(key, _)| keys.iter().any(|it| it.eq_ignore_ascii_case(key.trim())))?;
        Some(value.trim().trim_matches(['"', '\'']).into())
    })
}

fn beneath(mirror: &str, path: &str) -> Result<Url> {
    // The mirror's URL may hold a password, so it is not quoted.
    Url::parse(&format!("{}/{path}", mirror.trim_end_matches('/'))).or_else(|cause| {
        refused(format!("the mirror that pip or npm is set to use is no URL: {cause}"))
    })
}

fn site(url: &Url) -> String {
    url.origin().ascii_serialization()
}

/// The first `most` bytes at a URL, and where its redirects led.
fn get(client: &Client, mut url: Url, most: u64) -> Result<(Url, Vec<u8>)> {
    for _ in 0..MAX_REDIRECTS {
        let step = format!("download from {}", site(&url));
        let mut bare = url.clone();
        _ = (bare.set_username(""), bare.set_password(None), bare.set_fragment(None));
        let mut request = Request::get(bare.as_str()).header(ACCEPT, "text/html, */*;q=0.1");
        request = request.header(USER_AGENT, concat!("bulkhead/", env!("CARGO_PKG_VERSION")));
        if !url.username().is_empty() {
            let login = format!("{}:{}", url.username(), url.password().unwrap_or_default());
            let login: Vec<_> = percent_decode_str(&login).collect();
            request =
                request.header(AUTHORIZATION, format!("Basic {}", BASE64_STANDARD.encode(login)));
        }
        let request = request.body(String::new()).map_err(std::io::Error::other);
        let response = request.and_then(|request| client.send(request)).step(&step)?;
        let status = response.status();
        let next = response.headers().get(LOCATION).and_then(|it| url.join(it.to_str().ok()?).ok());
        match next.filter(|_| status.is_redirection()) {
            // A login stays only in a link that names no other host.
            Some(next) => url = next,
            None if status.is_success() => {
                let mut bytes = Vec::new();
                response.into_body().take(most).read_to_end(&mut bytes).step(&step)?;
                return Ok((url, bytes));
            }
            None => {
                return refused(format!("cannot {step}: it answered {status} for {}", url.path()));
            }
        }
    }
    refused(format!("cannot download from {}: it redirects without end", site(&url)))
}
