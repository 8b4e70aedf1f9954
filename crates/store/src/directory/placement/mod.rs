//! Where pieces go, and copying them there.

pub mod choosing;
pub mod copying;
pub mod draining;
pub mod surplus;
