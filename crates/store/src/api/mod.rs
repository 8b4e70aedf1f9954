//! What users call on a client.

pub mod builder;
mod lookup;
pub mod store;
#[cfg(test)]
mod tests;
