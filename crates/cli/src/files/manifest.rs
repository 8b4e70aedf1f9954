//! The list of what a server offers. Decoding admits only a tree of names that stay below their root.
//!
//! Each entry is, in little-endian: kind (u8), mode (u16), path length (u16), path, and for a file its region,
//! offset and length (u64 each).

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::text;

pub const MAX_BYTES: usize = 256 << 20;
pub const PERMISSION_BITS: u16 = 0o777;
const MAX_PATH_BYTES: usize = 4095;
const FOLDER: u8 = 0;
const FILE: u8 = 1;

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub path: PathBuf,
    pub mode: u16,
    /// `None` for a folder.
    pub contents: Option<Extent>,
}

/// Where a file's bytes lie among the server's regions. The region of an empty file means nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Extent {
    pub region: u64,
    pub offset: u64,
    pub len: u64,
}

impl Entry {
    pub fn len(&self) -> u64 {
        self.contents.map_or(0, |extent| extent.len)
    }
}

/// `entries` are in path order, which puts each folder just before its contents.
pub fn encode(entries: &[Entry]) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    for entry in entries {
        let path = entry.path.as_os_str().as_bytes();
        ensure!(path.len() <= MAX_PATH_BYTES, "{} is over {MAX_PATH_BYTES} bytes long", text::path(&entry.path));
        bytes.push(if entry.contents.is_some() { FILE } else { FOLDER });
        bytes.extend(entry.mode.to_le_bytes());
        bytes.extend((path.len() as u16).to_le_bytes());
        bytes.extend(path);
        if let Some(Extent { region, offset, len }) = entry.contents {
            bytes.extend([region, offset, len].map(u64::to_le_bytes).as_flattened());
        }
    }
    ensure!(bytes.len() <= MAX_BYTES, "the list of names is over {}", text::size(MAX_BYTES as u64));
    Ok(bytes)
}

pub fn decode(mut bytes: &[u8]) -> Result<Vec<Entry>> {
    let mut entries: Vec<Entry> = Vec::new();
    let mut total: u64 = 0;
    while !bytes.is_empty() {
        let entry = decode_entry(&mut bytes)?;
        let name = || text::path(&entry.path);
        let previous = entries.last();
        ensure!(previous.is_none_or(|previous| previous.path < entry.path), "{} is repeated or out of order", name());
        let open_folder = match previous {
            None => Path::new(""),
            Some(Entry { path, contents: None, .. }) => path,
            Some(Entry { path, .. }) => parent(path),
        };
        ensure!(open_folder.starts_with(parent(&entry.path)), "{} is in no listed folder", name());
        total = total.checked_add(entry.len()).context("its sizes overflow")?;
        entries.push(entry);
    }
    Ok(entries)
}

/// The empty path for a name at the top.
pub fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(Path::new(""))
}

fn decode_entry(bytes: &mut &[u8]) -> Result<Entry> {
    let [kind] = take(bytes)?;
    let mode = u16::from_le_bytes(take(bytes)?);
    let path_len = u16::from_le_bytes(take(bytes)?);
    let path = bytes.split_off(..path_len.into()).context("it is cut short")?;
    let is_plain = |name: &[u8]| !matches!(name, b"" | b"." | b"..") && !name.contains(&0);
    let stays_below = path.len() <= MAX_PATH_BYTES && path.split(|&byte| byte == b'/').all(is_plain);
    ensure!(stays_below, "\"{}\" is not a plain relative name", text::plain(path));
    ensure!(mode <= PERMISSION_BITS, "{} has mode {mode:o}, which is more than permissions", text::plain(path));
    let contents = match kind {
        FOLDER => None,
        FILE => {
            let mut word = || take(bytes).map(u64::from_le_bytes);
            let extent = Extent { region: word()?, offset: word()?, len: word()? };
            ensure!(extent.offset.checked_add(extent.len).is_some(), "the extent of {} overflows", text::plain(path));
            Some(extent)
        }
        _ => bail!("{} is of unknown kind {kind}", text::plain(path)),
    };
    Ok(Entry { path: OsStr::from_bytes(path).into(), mode, contents })
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Result<[u8; N]> {
    let (first, rest) = bytes.split_first_chunk().context("it is cut short")?;
    *bytes = rest;
    Ok(*first)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::path::Component;

    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::{Index, select};
    use proptest::test_runner::RngSeed;

    use super::*;

    fn file(path: &str) -> Entry {
        Entry { path: path.into(), mode: 0o644, contents: Some(Extent::default()) }
    }

    fn folder(path: &str) -> Entry {
        Entry { path: path.into(), mode: 0o755, contents: None }
    }

    /// Any valid manifest. The few letters make names share prefixes, and sort on both sides of '/'.
    fn tree() -> impl Strategy<Value = Vec<Entry>> {
        let name = vec(select(&b"a-.\n\xff"[..]), 1..4).prop_filter("dots", |name| name != b"." && name != b"..");
        let leaf = (vec(name, 1..4), 0..=PERMISSION_BITS, proptest::option::of(any::<(u64, u32, u32)>()));
        vec(leaf, 0..12).prop_map(|leaves| {
            let mut tree = BTreeMap::new();
            for (names, mode, extent) in leaves {
                let path: PathBuf = names.iter().map(|name| OsStr::from_bytes(name)).collect();
                tree.extend(path.ancestors().take(names.len()).skip(1).map(|above| (above.to_owned(), (0o755, None))));
                let contents =
                    extent.map(|(region, offset, len)| Extent { region, offset: offset.into(), len: len.into() });
                tree.entry(path).or_insert((mode, contents));
            }
            tree.into_iter().map(|(path, (mode, contents))| Entry { path, mode, contents }).collect()
        })
    }

    /// Whatever decodes is a tree below its root, and has one encoding.
    fn check_if_accepted(bytes: &[u8]) {
        let Ok(entries) = decode(bytes) else { return };
        assert_eq!(encode(&entries).unwrap(), bytes);
        for (index, entry) in entries.iter().enumerate() {
            assert!(entry.path.components().all(|part| matches!(part, Component::Normal(_))), "{entry:?}");
            assert!(entries[..index].iter().all(|earlier| earlier.path != entry.path), "{entry:?}");
            let holds_it = |earlier: &Entry| earlier.contents.is_none() && earlier.path == parent(&entry.path);
            assert!(entry.path.iter().count() == 1 || entries[..index].iter().any(holds_it), "{entry:?}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn every_tree_round_trips(entries in tree()) {
            prop_assert_eq!(decode(&encode(&entries).unwrap()).unwrap(), entries);
        }

        #[test]
        fn random_bytes_are_refused_or_harmless(bytes in vec(prop_oneof![0..3u8, any::<u8>()], 0..64)) {
            check_if_accepted(&bytes);
        }

        #[test]
        fn damaged_manifests_are_refused_or_harmless(
            entries in tree(),
            damage in vec((any::<Index>(), prop_oneof![select(&b"./\0\x01"[..]), any::<u8>()]), 0..3),
            cut in proptest::option::of(any::<Index>()),
        ) {
            let mut bytes = encode(&entries).unwrap();
            let len = bytes.len();
            if len > 0 {
                damage.iter().for_each(|(at, byte)| bytes[at.index(len)] = *byte);
                bytes.truncate(cut.map_or(len, |cut| cut.index(len)));
            }
            check_if_accepted(&bytes);
        }

        #[test]
        fn any_names_are_refused_or_harmless(names in vec((vec(select(&b"a./"[..]), 0..6), any::<bool>()), 1..4)) {
            let entry = |(name, is_file): &(Vec<u8>, bool)| {
                let name = std::str::from_utf8(name).unwrap();
                if *is_file { file(name) } else { folder(name) }
            };
            check_if_accepted(&encode(&names.iter().map(entry).collect::<Vec<_>>()).unwrap());
        }
    }

    #[test]
    fn each_refusal_names_its_cause() {
        let refusal = |entries: &[Entry]| decode(&encode(entries).unwrap()).unwrap_err().to_string();
        for name in ["", ".", "..", "../x", "/x", "a/../../x", "a//x", "a/", "a/./x", "a/x\0"] {
            assert!(refusal(&[folder("a"), file(name)]).contains("not a plain relative name"), "{name:?}");
        }
        assert_eq!(refusal(&[folder("a"), file("a")]), "a is repeated or out of order");
        assert_eq!(refusal(&[file("a"), file("a/b")]), "a/b is in no listed folder");
        assert!(refusal(&[Entry { mode: 0o4755, ..file("a") }]).contains("mode 4755"));
        let huge = |path, offset| Entry { contents: Some(Extent { region: 0, offset, len: u64::MAX }), ..file(path) };
        assert_eq!(refusal(&[huge("a", 1)]), "the extent of a overflows");
        assert_eq!(refusal(&[huge("a", 0), huge("b", 0)]), "its sizes overflow");
    }
}
