//! Checking that an address which a caller gives us is memory.

use std::fs::File;
use std::io::{BufRead, BufReader};

use crate::base::error::{Error, ErrorKind, Result};

/// Whether a range is mapped writable, or only readable. Anything else is an error.
pub(crate) fn is_writable(base: usize, len: usize) -> Result<bool> {
    let refuse =
        |why: String| Error::new(ErrorKind::Invalid, format!("cannot register {len} bytes at {base:#x}: {why}"));
    let end = base.checked_add(len).ok_or_else(|| refuse("the range overflows".to_owned()))?;
    // Without /proc the caller's word has to do.
    let Ok(maps) = File::open("/proc/self/maps") else { return Ok(true) };
    let (mut checked, mut writable) = (base, true);
    for line in BufReader::new(maps).split(b'\n').map_while(|line| line.ok()) {
        let Some((start, stop, permissions)) = parse(&line) else { continue };
        if checked >= end || start > checked || (stop > checked && !permissions.starts_with(b"r")) {
            break;
        }
        if stop > checked {
            checked = stop;
            writable &= permissions.starts_with(b"rw");
        }
    }
    if checked >= end {
        Ok(writable)
    } else {
        Err(refuse(format!("{checked:#x} is not mapped, readable host memory, and no loaded CUDA driver knows it")))
    }
}

fn parse(line: &[u8]) -> Option<(usize, usize, &[u8])> {
    let mut fields = line.split(|byte| matches!(byte, b'-' | b' '));
    let mut address = || usize::from_str_radix(str::from_utf8(fields.next()?).ok()?, 16).ok();
    Some((address()?, address()?, fields.next()?))
}
