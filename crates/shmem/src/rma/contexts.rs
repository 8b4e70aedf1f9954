//! All the contexts of a PE.

use std::sync::{Arc, Mutex};

use polyrail::internal::lock;

use super::Context;
use crate::transport::LocalPe;

#[derive(Default)]
pub struct Contexts {
    /// `SHMEM_CTX_DEFAULT`.
    pub default: Context,
    /// For the library's own traffic, which the program's fences and quiets need not wait for.
    pub internal: Context,
    /// Those that the program has created.
    created: Mutex<Vec<Arc<Context>>>,
}

impl Contexts {
    /// Keeps a context until it is destroyed, and returns where it is.
    pub fn add(&self, context: Context) -> *const Context {
        let context = Arc::new(context);
        let pointer = Arc::as_ptr(&context);
        lock(&self.created).push(context);
        pointer
    }

    /// Completes and frees the program's contexts that are `chosen`, and returns how many there were.
    pub fn destroy(&self, local: &LocalPe, chosen: impl Fn(&Context) -> bool) -> usize {
        let removed: Vec<_> = lock(&self.created).extract_if(.., |context| chosen(context)).collect();
        for context in &removed {
            context.quiet(local);
        }
        removed.len()
    }

    pub fn for_each(&self, mut visit: impl FnMut(&Context)) {
        // A visit may wait, and a wait comes back here, so the lock cannot be held meanwhile.
        let created = lock(&self.created).clone();
        visit(&self.default);
        visit(&self.internal);
        for context in &created {
            visit(context);
        }
    }
}
