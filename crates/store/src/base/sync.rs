//! Threads and random numbers.

use std::thread::JoinHandle;

use super::error::{Error, Result};

pub(crate) fn spawn(name: &str, run: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    std::thread::Builder::new().name(name.to_owned()).spawn(run).map_err(|error| Error::system("start a thread", error))
}

pub(crate) fn random() -> Result<u64> {
    getrandom::u64().map_err(|error| Error::system("get random numbers", error))
}
