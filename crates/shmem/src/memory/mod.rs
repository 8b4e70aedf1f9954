//! Symmetric memory: where it is, how it is shared on a host, how the heap is carved up, and atomics on it.

mod atomic;
pub mod executable;
mod heap;
mod sharing;
mod space;
mod span;
pub mod statics;

pub use atomic::{AtomicKind, AtomicOp};
pub use heap::Heap;
pub use sharing::{Mapping, MemoryHandle};
pub use space::{HEAP, Place, Segment, Space};
pub use span::{Address, Span};
