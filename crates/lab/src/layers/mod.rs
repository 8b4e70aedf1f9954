//! A check that a crate's imports point one way.

mod imports;
mod rules;
mod source;

pub use rules::{assert_layers, layer_violations};
