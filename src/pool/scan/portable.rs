//! The kernel that runs anywhere, and the model for the others.

use super::{Bitmap, STREAMS, Sieve, Window};
use crate::pool::descriptors::load;
use crate::pool::query::{Filter, Query};

#[inline(never)]
pub(super) fn mark(window: Window<'_>, query: &Query<'_>, bitmap: &mut Bitmap) -> bool {
    window.mark(Portable { spacing: window.spacing() }, query, bitmap)
}

#[derive(Clone, Copy)]
struct Portable {
    spacing: usize,
}

impl Portable {
    /// # Safety
    /// As for [`Sieve`].
    #[inline(always)]
    unsafe fn passing(self, field: *const u8, test: impl Fn(u32) -> bool) -> u32 {
        // SAFETY: each member of the group has this field.
        let passes = |member| test(unsafe { load(field.add(member as usize * self.spacing)) });
        // Nearly every group fails whole. A branch for each member then takes the fewest
        // instructions, which lets the processor keep the most loads in flight.
        for member in 0..STREAMS {
            if passes(member) {
                return (0..STREAMS)
                    .fold(0, |mask, member| mask | u32::from(passes(member)) << member);
            }
        }
        0
    }
}

impl Sieve for Portable {
    #[inline(always)]
    unsafe fn equal(self, field: *const u8, value: u32) -> u32 {
        // SAFETY: passed on to the caller.
        unsafe { self.passing(field, |found| found == value) }
    }

    #[inline(always)]
    unsafe fn in_filter(self, field: *const u8, filter: Filter<'_>) -> u32 {
        // SAFETY: passed on to the caller.
        unsafe { self.passing(field, |found| filter.may_hold(found)) }
    }
}
