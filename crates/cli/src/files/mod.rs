//! `polyrail serve` and `polyrail pull`.
//!
//! The server registers its files, and a manifest that says where each one's bytes are. The puller reads them
//! one-sidedly. Before it gives a file its name, it asks the server whether that file has changed, since only then
//! is it known that the bytes belong together.

mod copy;
mod links;
mod manifest;
mod output;
pub mod pull;
pub mod serve;
mod walk;

const MANIFEST_LABEL: &str = "manifest";

/// A question lists entries by index. The answer is the first of them whose file has changed, or this.
const NONE_CHANGED: u64 = u64::MAX;
