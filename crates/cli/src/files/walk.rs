//! Finding what the paths given to `serve` hold. Symbolic links are followed, so a model cache arrives as plain files.

use std::fs::{self, Metadata};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::{stop, text};

const MAX_ENTRIES: usize = 1 << 22;

pub struct Found {
    /// What pullers call it.
    pub name: PathBuf,
    pub source: PathBuf,
    pub metadata: Metadata,
}

/// Returns files and folders in the order of their names.
pub fn walk(paths: &[PathBuf]) -> Result<Vec<Found>> {
    let mut roots = paths.iter().map(|path| Ok((served_name(path)?, path))).collect::<Result<Vec<_>>>()?;
    roots.sort();
    for pair in roots.windows(2) {
        let [name, first, second] = [&pair[0].0, pair[0].1, pair[1].1].map(|path| text::path(path));
        ensure!(pair[0].0 != pair[1].0, "{first} and {second} would both be served as {name}");
    }
    let mut walker = Walker::default();
    for (name, path) in roots {
        let metadata = fs::metadata(path).with_context(|| cannot_read(path))?;
        ensure!(metadata.is_file() || metadata.is_dir(), "{} is neither a file nor a folder", text::path(path));
        walker.visit(name, path.clone())?;
    }
    Ok(walker.found)
}

pub fn cannot_read(path: &Path) -> String {
    format!("cannot read {}", text::path(path))
}

fn served_name(path: &Path) -> Result<PathBuf> {
    if let Some(name) = path.file_name() {
        return Ok(name.into());
    }
    let real = path.canonicalize().with_context(|| cannot_read(path))?;
    Ok(real.file_name().context("the root folder has no name to be served under; name what is in it")?.into())
}

#[derive(Default)]
struct Walker {
    found: Vec<Found>,
    /// The real paths of the folders that the walk is inside.
    inside: Vec<PathBuf>,
}

impl Walker {
    fn visit(&mut self, name: PathBuf, source: PathBuf) -> Result<()> {
        stop::check()?;
        ensure!(self.found.len() < MAX_ENTRIES, "there are over {MAX_ENTRIES} files and folders to serve");
        let skip = |why: &str| {
            text::warn(&format!("skipping {}: {why}", text::path(&source)));
            Ok(())
        };
        let metadata = match fs::metadata(&source) {
            Err(error) if source.is_symlink() => return skip(&format!("the link cannot be followed: {error}")),
            outcome => outcome.with_context(|| cannot_read(&source))?,
        };
        if metadata.is_file() {
            self.found.push(Found { name, source, metadata });
            return Ok(());
        }
        if !metadata.is_dir() {
            return skip("it is neither a file nor a folder");
        }
        let real = source.canonicalize().with_context(|| cannot_read(&source))?;
        if self.inside.iter().any(|folder| folder.starts_with(&real)) {
            return skip("it leads back to a folder that holds it");
        }
        let children = fs::read_dir(&source).and_then(|list| list.map(|child| Ok(child?.file_name())).collect());
        let mut children: Vec<_> = children.with_context(|| cannot_read(&source))?;
        children.sort();
        self.found.push(Found { name: name.clone(), source: source.clone(), metadata });
        self.inside.push(real);
        for child in children {
            self.visit(name.join(&child), source.join(&child))?;
        }
        self.inside.pop();
        Ok(())
    }
}
