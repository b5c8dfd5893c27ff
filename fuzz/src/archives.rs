//! Snapshots and images. An input is an archive, or, after a `#`, lines that describe one:
//! `KIND PATH [TEXT]`, where KIND is tar's own letter, and TEXT a file's contents or a link's target.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use bulkhead_store::ImportLimits;
use data_encoding::HEXLOWER;
use flate2::Compression;
use flate2::write::GzEncoder;
use ring::digest::{SHA256, digest};
use serde_json::json;
use tar::{Builder, EntryType, Header};

use crate::files::Yard;
use crate::{accepted, parts};

const BYTES: u64 = 1 << 20;
const ENTRIES: u64 = 64;

/// It stays in its folder and its limits, and once exported it imports again.
pub fn snapshot(input: &[u8]) -> Option<()> {
    let yard = Yard::new();
    let mut packed = GzEncoder::new(Vec::new(), Compression::none());
    match input.strip_prefix(b"#") {
        Some(lines) => packed.write_all(&described(&yard.expand(lines))),
        None => packed.write_all(&with_checksums(input)),
    }
    .unwrap();
    let (store, mut limits) = (bulkhead_store::Store::at(yard.inside()), ImportLimits::default());
    (limits.bytes, limits.entries) = (BYTES, ENTRIES);
    let imported = accepted(store.import(&packed.finish().unwrap()[..], "one", limits, false));
    if imported.is_some() {
        let mut exported = Vec::new();
        store.export("one", &mut exported).unwrap();
        store.import(&exported[..], "two", ImportLimits::default(), false).unwrap();
        assert_harmless(&yard.inside());
    } else {
        assert_eq!(fs::read_dir(store.layers()).map_or(0, Iterator::count), 0, "a layer is left");
    }
    yard.finish();
    imported
}

/// It stays in its folder and its limits. Each part of a description is a layer.
pub fn image(input: &[u8]) -> Option<()> {
    let yard = Yard::new();
    let archive = match input.strip_prefix(b"#") {
        Some(lines) => saved(&parts(&yard.expand(lines))),
        None => with_checksums(input),
    };
    let source = yard.inside().join("archive");
    fs::write(&source, archive).unwrap();
    let store = bulkhead_image::Store::at(yard.inside().join("images"));
    let (name, mut limits) = ("one".parse().unwrap(), bulkhead_image::Limits::default());
    (limits.bytes, limits.files) = (BYTES, ENTRIES);
    let image = accepted(store.import(File::open(source).unwrap(), &name, None, limits));
    if let Some(image) = &image {
        assert_harmless(&image.root());
        assert!(store.list().unwrap()[0].size_bytes <= BYTES);
    }
    yard.finish();
    image.map(drop)
}

/// There is no set-id file and no device but a whiteout.
fn assert_harmless(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let Ok(found) = entry.metadata() else { continue };
        assert!(found.is_dir() || found.mode() & 0o6000 == 0 && found.rdev() == 0, "{entry:?}");
        if found.is_dir() {
            assert_harmless(&entry.path());
        }
    }
}

/// Without this, no changed header would get past its checksum.
fn with_checksums(input: &[u8]) -> Vec<u8> {
    let mut bytes = input.to_vec();
    for block in bytes.as_chunks_mut::<512>().0.iter_mut().filter(|it| it[257..262] == *b"ustar") {
        let mut header = Header::from_byte_slice(block).clone();
        header.set_cksum();
        *block = *header.as_bytes();
    }
    bytes
}

fn described(lines: &[u8]) -> Vec<u8> {
    let mut archive = Builder::new(Vec::new());
    for line in lines.split(|byte| *byte == b'\n').take(2 * ENTRIES as usize) {
        let mut words = line.splitn(3, |byte| *byte == b' ');
        if let (Some(&[kind]), Some(path)) = (words.next(), words.next()) {
            add(&mut archive, kind, path, words.next().unwrap_or_default());
        }
    }
    archive.into_inner().unwrap()
}

/// The names are written as they are, which `Builder` would refuse.
fn add(archive: &mut Builder<Vec<u8>>, kind: u8, path: &[u8], text: &[u8]) {
    let (kind, mut header) = (EntryType::new(kind), Header::new_gnu());
    let is_link = kind.is_symlink() || kind.is_hard_link();
    let (target, contents) = if is_link { (text, &[][..]) } else { (&[][..], text) };
    let fields = header.as_old_mut();
    _ = ((&mut fields.name[..]).write(path), (&mut fields.linkname[..]).write(target));
    header.set_entry_type(kind);
    header.set_mode([0o6777, 0o644, 0, 0o755][path.len() % 4]);
    header.set_mtime(1);
    header.set_size(contents.len() as u64);
    header.set_cksum();
    archive.append(&header, contents).unwrap();
}

/// As `docker save` writes it.
fn saved(layers: &[&[u8]]) -> Vec<u8> {
    let (mut archive, mut digests) = (Builder::new(Vec::new()), Vec::new());
    for layer in layers.iter().take(4).map(|lines| described(lines)) {
        let name = format!("sha256:{}", HEXLOWER.encode(digest(&SHA256, &layer).as_ref()));
        add(&mut archive, b'0', name.as_bytes(), &layer);
        digests.push(name);
    }
    let machine = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
    let rootfs = json!({"type": "layers", "diff_ids": digests});
    let config = json!({"os": "linux", "architecture": machine, "rootfs": rootfs});
    let manifest = json!([{"Config": "config", "Layers": digests}]);
    add(&mut archive, b'0', b"config", config.to_string().as_bytes());
    add(&mut archive, b'0', b"manifest.json", manifest.to_string().as_bytes());
    archive.into_inner().unwrap()
}
