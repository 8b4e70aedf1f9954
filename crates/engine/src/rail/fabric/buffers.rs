//! Registered buffers for messages.

use std::io;
use std::sync::Arc;

use polyrail_proto::flow::MAX_MESSAGE;

use super::library::{Domain, Local, Registration};
use crate::memory::backing::Backing;
use crate::memory::mapping::Mapping;
use crate::memory::span::Span;

const SLAB: usize = 64 * MAX_MESSAGE;

/// It grows as needed, and must outlive the endpoint that uses it.
pub(super) struct Buffers {
    domain: Arc<dyn Domain>,
    free: Vec<Local>,
    /// Each registration is dropped before its memory.
    slabs: Vec<(Registration, Mapping)>,
}

impl Buffers {
    pub fn new(domain: Arc<dyn Domain>) -> Self {
        Self { domain, free: Vec::new(), slabs: Vec::new() }
    }

    /// A buffer of [`MAX_MESSAGE`] bytes.
    pub fn take(&mut self) -> io::Result<Local> {
        loop {
            if let Some(buffer) = self.free.pop() {
                return Ok(buffer);
            }
            let mapping = Mapping::anonymous(SLAB)?;
            let mut slab = Span { address: mapping.base(), len: SLAB };
            // SAFETY: the mapping is kept beside the registration, and dropped after it.
            let registration = unsafe { Arc::clone(&self.domain).register(&Backing::plain(slab.pointer(), SLAB)) }?;
            while slab.len > 0 {
                self.free.push(Local {
                    span: slab.split_front(MAX_MESSAGE),
                    descriptor: registration.descriptor,
                    on_gpu: false,
                });
            }
            self.slabs.push((registration, mapping));
        }
    }

    /// # Safety
    /// The buffer must be from [`Buffers::take`], and nothing may use it any more.
    pub unsafe fn put(&mut self, mut buffer: Local) {
        buffer.span.len = MAX_MESSAGE;
        self.free.push(buffer);
    }
}
