//! What the benchmarks have in common.

#![allow(dead_code, reason = "the tests use none of it")]

use polyrail_lab::{Lab, in_lab};

pub type Part = (&'static str, fn(&mut Lab));

/// Runs the parts that the command line names, or all of them.
pub fn run_parts(parts: &[Part]) {
    let wanted: Vec<String> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let names: Vec<_> = parts.iter().map(|(name, _)| *name).collect();
    if let Some(unknown) = wanted.iter().find(|word| !names.contains(&word.as_str())) {
        eprintln!("there is no part {unknown:?}; the parts are {}", names.join(", "));
        std::process::exit(2);
    }
    // `cargo test --all-targets` runs benchmarks too, without this flag.
    if std::env::args().any(|word| word == "--bench") {
        let chosen = |(name, _): &Part| wanted.is_empty() || wanted.iter().any(|word| word == name);
        parts.iter().copied().filter(chosen).for_each(|(_, part)| in_lab(part));
    }
}

/// The value that `fraction` of `samples` do not exceed.
pub fn quantile<T: Ord + Copy>(samples: &[T], fraction: f64) -> T {
    let mut sorted = samples.to_vec();
    sorted.sort_unstable();
    sorted[((sorted.len() - 1) as f64 * fraction).round() as usize]
}
