//! Symmetric addresses. An object is named by segment and offset, so it may lie anywhere in each PE.

use super::{Address, Span};
use crate::call::Site;

/// The first segment. The others are the program's global and static variables.
pub const HEAP: usize = 0;

#[derive(Clone, Copy)]
pub struct Segment {
    pub span: Span,
    pub writable: bool,
}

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

pub struct Space {
    heap: Span,
    segments: Vec<Segment>,
    /// For each segment and PE, where we have it mapped, or null.
    views: Vec<Address>,
    /// The first of those, apart so that one comparison checks a PE's number.
    heap_views: Vec<Address>,
    pes: usize,
}

impl Space {
    pub fn new(segments: Vec<Segment>, me: usize, pes: usize) -> Self {
        let view = |segment: &Segment, pe| if pe == me { segment.span.start() } else { Address::NULL };
        let views: Vec<_> = segments.iter().flat_map(|segment| (0..pes).map(move |pe| view(segment, pe))).collect();
        Self { heap: segments[HEAP].span, segments, heap_views: views[..pes].to_vec(), views, pes }
    }

    /// The view must stay mapped as long as this is in use.
    pub fn set_view(&mut self, segment: usize, pe: usize, view: Span) {
        assert!(view.len() == self.segments[segment].span.len());
        self.views[segment * self.pes + pe] = view.start();
        self.heap_views[pe] = self.views[HEAP * self.pes + pe];
    }

    pub fn heap(&self) -> Span {
        self.heap
    }

    pub fn segments(&self) -> &[Segment] {
        &self.segments
    }

    #[inline(always)]
    fn offset_in(segment: Span, object: Span) -> Option<usize> {
        let offset = object.start().0.wrapping_sub(segment.start().0);
        (offset < segment.len() && object.len() <= segment.len() - offset).then_some(offset)
    }

    /// The quick way to an object of a near PE's heap.
    #[inline(always)]
    pub fn near_heap(&self, object: Span, pe: usize) -> Option<Span> {
        self.view(Place { segment: HEAP, offset: Self::offset_in(self.heap, object)? }, object.len(), pe)
    }

    /// The same for one word, if it is aligned. It then cannot reach past the end.
    #[inline(always)]
    pub fn near_word<const BYTES: usize>(&self, word: Address, pe: usize) -> Option<Span> {
        let offset = word.0.wrapping_sub(self.heap.start().0);
        let base = self.heap_views.get(pe).filter(|base| **base != Address::NULL)?;
        let theirs = Address(base.0.wrapping_add(offset));
        (offset < self.heap.len() && theirs.0.is_multiple_of(BYTES)).then(|| theirs.span(BYTES))
    }

    pub fn find(&self, object: Span) -> Option<Place> {
        let within = |(segment, it): (_, &Segment)| Some(Place { segment, offset: Self::offset_in(it.span, object)? });
        self.segments.iter().enumerate().find_map(within)
    }

    /// As [`Space::find`], for an object that must be symmetric.
    #[inline]
    pub fn locate(&self, call: Site, object: Span, writes: bool) -> Place {
        let place = self.find(object).filter(|place| !writes || self.segments[place.segment].writable);
        place.unwrap_or_else(|| self.refuse(call, object))
    }

    /// As [`Space::locate`], for the word of an atomic or a wait.
    #[inline]
    pub fn locate_words(&self, call: Site, words: Span, width: usize, writes: bool) -> Place {
        if words.start().0 & (width - 1) != 0 {
            call.fail(format_args!("address {:#x} is not aligned to {width} bytes", words.start().0));
        }
        self.locate(call, words, writes)
    }

    #[cold]
    fn refuse(&self, call: Site, object: Span) -> ! {
        let (address, len) = (object.start().0, object.len());
        let cause = match (self.find(object), self.find(object.start().span(1))) {
            (Some(_), _) => format!("address {address:#x} is constant"),
            (None, Some(Place { segment, .. })) => {
                let end = if segment == HEAP { "the symmetric heap" } else { "the global variables" };
                format!("the {len} bytes at {address:#x} are not symmetric: they reach past {end}")
            }
            (None, None) => format!(
                "address {address:#x} is not symmetric: it is neither in the symmetric heap nor a global or static \
                 variable of the executable"
            ),
        };
        call.fail(format_args!("{cause}"))
    }

    /// A PE's copy of bytes that have been located, if we can load and store them.
    #[inline(always)]
    pub fn view(&self, place: Place, len: usize, pe: usize) -> Option<Span> {
        let base = self.views[place.segment * self.pes + pe];
        (base != Address::NULL).then(|| Address(base.0 + place.offset).span(len))
    }

    /// Our bytes at a place that a peer names, if there are such.
    pub fn check(&self, place: Place, len: usize, writes: bool) -> Option<Span> {
        let segment = self.segments.get(place.segment).filter(|segment| segment.writable || !writes)?;
        (place.offset.checked_add(len)? <= segment.span.len()).then(|| segment.span.part(place.offset, len))
    }
}
