//! Amounts of memory: what users ask for, and what the machine has.

use anyhow::{Result, ensure};

pub fn parse_size(text: &str) -> Result<u64> {
    let size = polyrail::parse_size(text)?;
    ensure!(size > 0, "it must be at least 1 byte");
    Ok(size)
}

pub fn available_memory() -> Option<u64> {
    let report = std::fs::read_to_string("/proc/meminfo").ok()?;
    polyrail::parse_size(report.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?.trim()).ok()
}
