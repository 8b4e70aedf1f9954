//! `polyrail pull`: choosing what to copy, and reporting on it.

use std::collections::HashMap;
use std::path::{Component, Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use polyrail::{Engine, Peer, RemoteRegion, Rights};
use serde_json::{Value, json};

use super::MANIFEST_LABEL;
use super::copy::{self, Source};
use super::manifest::{self, Entry};
use super::output::Output;
use crate::rails::Shares;
use crate::rpc::{Caller, Service};
use crate::{net, text};

/// Copy files and folders from `polyrail serve`, over all rails
#[derive(clap::Args)]
#[command(after_help = "\
A file gets its name only once it is whole, and then replaces any file of that
name. Nothing is written outside the output folder.

Examples:
  polyrail pull node1                        everything, into the current folder
  polyrail pull node1 --list                 see what there is
  polyrail pull node1:9000 llama -o /models  one folder, to /models/llama
  polyrail pull node1 llama/config.json      one file, to llama/config.json")]
pub struct Options {
    /// The machine that runs `polyrail serve`; port 7440 if none is given
    #[arg(value_name = "HOST[:PORT]")]
    host: String,

    /// Files and folders to copy, as --list shows them [default: all]
    #[arg(value_name = "NAME")]
    names: Vec<PathBuf>,

    /// Where to put them; made if it is missing
    #[arg(short, long, value_name = "FOLDER", default_value = ".")]
    output: PathBuf,

    /// List what would be copied, and copy nothing
    #[arg(short, long)]
    list: bool,

    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let (engine, peer) = net::dial(&options.host)?;
    let source = survey(&engine, peer)?;
    let chosen = choose(&source.entries, &options.names)?;
    let chosen_entries = || chosen.iter().map(|&index| &source.entries[index]);
    if options.list {
        return text::print(&listing(chosen_entries(), options.json));
    }

    let output = Output::open(&options.output)?;
    let style = ProgressStyle::with_template("{wide_bar} {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left")?;
    let progress = ProgressBar::new(chosen_entries().map(Entry::len).sum()).with_style(style);
    let started = Instant::now();
    let outcome = copy::copy(&engine, &source, &chosen, output, progress.with_finish(ProgressFinish::AndClear))?;
    let seconds = started.elapsed().as_secs_f64();

    let shares = Shares::between(&[], &source.peer.lanes());
    let rate = outcome.bytes as f64 / seconds;
    let changed: Vec<String> = outcome.changed.iter().map(|&index| text::path(&source.entries[index].path)).collect();
    text::print(&if options.json {
        text::json(json!({
            "files": outcome.files,
            "bytes": outcome.bytes,
            "seconds": seconds,
            "bytes_per_second": rate,
            "changed": changed,
            "rails": shares.json(),
        }))
    } else {
        let (files, size) = (text::count(outcome.files, "file"), text::size(outcome.bytes));
        let table = if shares.is_split() { format!("\n\n{}", shares.table()) } else { String::new() };
        format!("Pulled {files}, {size}, in {seconds:.2} s ({}/s).{table}", text::size(rate as u64))
    })?;
    changed.iter().for_each(|name| text::warn(&format!("{name} has changed since `polyrail serve` started")));
    ensure!(changed.is_empty(), "left out {}; restart the server and pull again", text::count(changed.len(), "file"));
    Ok(())
}

/// Learns what the peer offers.
fn survey(engine: &Engine, peer: Peer) -> Result<Source> {
    let regions = peer.regions()?;
    let rpc = Caller::new(engine, &peer, &regions, Service::Files)?;
    let manifest =
        regions.iter().find(|region| region.label() == MANIFEST_LABEL).context("the peer has no manifest")?;
    let entries = manifest::decode(&fetch_manifest(engine, &peer, manifest)?).context("the peer's manifest is bad")?;
    let regions: HashMap<_, _> = regions.into_iter().map(|region| (region.id(), region)).collect();
    Ok(Source { peer, rpc, entries, regions })
}

fn fetch_manifest(engine: &Engine, peer: &Peer, remote: &RemoteRegion) -> Result<Vec<u8>> {
    let (size, limit) = (text::size(remote.len()), text::size(manifest::MAX_BYTES as u64));
    ensure!(remote.len() <= manifest::MAX_BYTES as u64, "the peer's manifest of {size} is over the limit of {limit}");
    let local = engine.register(vec![0; remote.len() as usize], Rights::None)?;
    net::read_region(peer, remote, &local).context("cannot read the peer's manifest")?;
    Ok(local.into_vec()?)
}

/// The indices of what was named, of all below it and of the folders above it, in order.
fn choose(entries: &[Entry], names: &[PathBuf]) -> Result<Vec<usize>> {
    let find = |path: &Path| entries.binary_search_by(|entry| entry.path.as_path().cmp(path)).ok();
    let mut is_chosen = vec![names.is_empty(); entries.len()];
    for name in names {
        let path: PathBuf = name.components().filter(|part| *part != Component::CurDir).collect();
        let Some(first) = (if name == Path::new(".") { Some(0) } else { find(&path) }) else {
            bail!("the peer serves nothing named \"{}\"; --list shows what it has", text::path(name));
        };
        let below = (first..entries.len()).take_while(|&index| entries[index].path.starts_with(&path));
        below.chain(path.ancestors().filter_map(find)).for_each(|index| is_chosen[index] = true);
    }
    Ok((0..entries.len()).filter(|&index| is_chosen[index]).collect())
}

fn listing<'a>(entries: impl Iterator<Item = &'a Entry>, as_json: bool) -> String {
    if as_json {
        let describe = |entry: &Entry| {
            let kind = if entry.contents.is_some() { "file" } else { "folder" };
            json!({ "name": text::path(&entry.path), "kind": kind, "bytes": entry.len() })
        };
        return text::json(json!({ "entries": entries.map(describe).collect::<Value>() }));
    }
    let row = |entry: &Entry| match entry.contents {
        Some(extent) => vec![text::size(extent.len), text::path(&entry.path)],
        None => vec![String::new(), format!("{}/", text::path(&entry.path))],
    };
    text::table("><", &["size", "name"], entries.map(row))
}
