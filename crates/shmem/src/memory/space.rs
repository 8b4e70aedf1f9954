//! Symmetric addresses. An object is named by segment and offset, so it may lie anywhere in each PE.

use super::{Address, Span};
use crate::call::CallSite;

/// The first segment. The others are the program's global and static variables.
pub const HEAP: usize = 0;

#[derive(Clone, Copy)]
pub struct Segment {
    pub span: Span,
    pub writable: bool,
}

/// A symmetric address: the same one names an object on every PE.
#[derive(Clone, Copy)]
pub struct Place {
    pub segment: usize,
    pub offset: usize,
}

impl Place {
    pub fn after(self, bytes: usize) -> Self {
        Self { offset: self.offset + bytes, ..self }
    }
}

/// This PE's segments, and its views of the near PEs'.
pub struct Space {
    heap: Span,
    segments: Vec<Segment>,
    /// For each segment and PE, our mapping of it.
    views: Vec<Option<Span>>,
    /// For each PE, where our mapping of its heap begins, or null. One comparison then checks a PE's number too.
    heap_views: Vec<Address>,
    pes: usize,
}

impl Space {
    pub fn new(segments: Vec<Segment>, me: usize, pes: usize) -> Self {
        let mut space = Self {
            heap: segments[HEAP].span,
            views: vec![None; segments.len() * pes],
            heap_views: vec![Address::NULL; pes],
            segments,
            pes,
        };
        for segment in 0..space.segments.len() {
            space.set_view(segment, me, space.segments[segment].span);
        }
        space
    }

    pub fn set_view(&mut self, segment: usize, pe: usize, view: Span) {
        assert!(view.len() == self.segments[segment].span.len());
        self.views[segment * self.pes + pe] = Some(view);
        if segment == HEAP {
            self.heap_views[pe] = view.start();
        }
    }

    pub fn heap(&self) -> Span {
        self.heap
    }

    pub fn segments(&self) -> &[Segment] {
        &self.segments
    }

    #[inline(always)]
    fn offset_in(segment: Span, object: Address, len: usize) -> Option<usize> {
        let offset = object.0.wrapping_sub(segment.start().0);
        (offset < segment.len() && len <= segment.len() - offset).then_some(offset)
    }

    /// The quick way to a near PE's copy of an object in the heap.
    #[inline(always)]
    pub fn near_heap(&self, object: Address, len: usize, pe: usize) -> Option<Span> {
        let offset = Self::offset_in(self.heap, object, len)?;
        let base = self.heap_views.get(pe).filter(|base| **base != Address::NULL)?;
        // SAFETY: the bytes lie within our heap, and the view is a span as long as that.
        Some(unsafe { Address(base.0 + offset).span(len) })
    }

    /// The same for one word, if it is aligned.
    #[inline(always)]
    pub fn near_word<const BYTES: usize>(&self, word: Address, pe: usize) -> Option<Span> {
        let offset = word.0.wrapping_sub(self.heap.start().0);
        let base = self.heap_views.get(pe).filter(|base| **base != Address::NULL)?;
        let theirs = Address(base.0.wrapping_add(offset));
        if offset < self.heap.len() && theirs.0.is_multiple_of(BYTES) {
            // SAFETY: it begins within the view, which ends at a page boundary that no aligned word crosses.
            Some(unsafe { theirs.span(BYTES) })
        } else {
            None
        }
    }

    /// The place of `len` bytes of this PE's, if they are symmetric.
    pub fn find(&self, object: Address, len: usize) -> Option<Place> {
        for (index, segment) in self.segments.iter().enumerate() {
            if let Some(offset) = Self::offset_in(segment.span, object, len) {
                return Some(Place { segment: index, offset });
            }
        }
        None
    }

    /// As [`Space::find`], but it ends the job unless the bytes are symmetric, and writable if the call `writes`.
    #[inline]
    pub fn locate(&self, call: CallSite, object: Address, len: usize, writes: bool) -> Place {
        match self.find(object, len) {
            Some(place) if !writes || self.segments[place.segment].writable => place,
            _ => self.refuse(call, object, len),
        }
    }

    /// As [`Space::locate`], for the words of an atomic or a wait, which must be aligned to their `width`.
    #[inline]
    pub fn locate_words(&self, call: CallSite, words: Address, len: usize, width: usize, writes: bool) -> Place {
        if words.0 & (width - 1) != 0 {
            call.fail(format_args!("address {:#x} is not aligned to {width} bytes", words.0));
        }
        self.locate(call, words, len, writes)
    }

    #[cold]
    fn refuse(&self, call: CallSite, object: Address, len: usize) -> ! {
        let address = object.0;
        if self.find(object, len).is_some() {
            call.fail(format_args!("address {address:#x} is constant"));
        }
        if let Some(start) = self.find(object, 1) {
            let end = if start.segment == HEAP { "the symmetric heap" } else { "the global variables" };
            call.fail(format_args!("the {len} bytes at {address:#x} are not symmetric: they reach past {end}"));
        }
        call.fail(format_args!(
            "address {address:#x} is not symmetric: it is neither in the symmetric heap nor a global or static \
             variable of the executable"
        ))
    }

    /// This PE's copy of bytes that have been located.
    #[inline]
    pub fn ours(&self, place: Place, len: usize) -> Span {
        self.segments[place.segment].span.part(place.offset, len)
    }

    /// A PE's copy of bytes that have been located, if we can load and store them.
    #[inline(always)]
    pub fn view(&self, place: Place, len: usize, pe: usize) -> Option<Span> {
        let view = self.views[place.segment * self.pes + pe]?;
        Some(view.part(place.offset, len))
    }

    /// Our bytes at a place that a peer names, if there are such.
    pub fn check(&self, place: Place, len: usize, writes: bool) -> Option<Span> {
        let segment = self.segments.get(place.segment).filter(|segment| segment.writable || !writes)?;
        (place.offset.checked_add(len)? <= segment.span.len()).then(|| segment.span.part(place.offset, len))
    }
}
