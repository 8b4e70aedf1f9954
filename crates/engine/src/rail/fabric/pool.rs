//! Registered buffers for messages.

use std::io;
use std::sync::Arc;

use polyrail_proto::flow::MAX_MESSAGE;

use super::library::{Domain, Local, Registration};
use crate::memory::copy::Span;
use crate::memory::{Backing, Mapping};

const SLAB: usize = 64 * MAX_MESSAGE;

/// It grows as needed, and must outlive the endpoint that uses it.
pub(super) struct Pool {
    domain: Arc<dyn Domain>,
    free: Vec<Local>,
    /// Each registration is dropped before its memory.
    slabs: Vec<(Registration, Mapping)>,
}

impl Pool {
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

    pub fn put(&mut self, mut buffer: Local) {
        buffer.span.len = MAX_MESSAGE;
        self.free.push(buffer);
    }
}
