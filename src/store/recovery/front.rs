//! The start of the shared memory: what a newcomer must know of those who have the store open, and
//! what the last of them knew.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::compiler_fence;

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::ErrorKind;
use crate::os::disk::Open;
use crate::os::error::{Doing, Error, Result};
use crate::os::home::Home;
use crate::os::shared::{self, Carver, Part, shareable};
use crate::store::log::{Geometry, Mode};

/// Change it with the layout of any part of the shared memory.
const LAYOUT: [u8; 8] = *b"RSCDshm3";
const LAYOUT_OF_0_1: [u8; 8] = *b"RSCDshm1";

/// Every release keeps these fields in their places. Release 0.1 had the first 64 bytes.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Front {
    /// Zeros until an open has finished.
    layout: [u8; 8],
    salt: u64,
    // The log keeps these four.
    pub end: u64,
    failed: u32,
    failures: u32,
    pub synced: u64,
    geometry: Geometry,
    is_power: u32,
    padding: u32,
    /// Says that the rest is there.
    tag: [u8; 8],
    release: [u8; 24],
    /// An open found that the log ends before this position, which it once reached.
    pub shortfall: u64,
    pub boot_time: u64,
}

shareable!(Front);

pub(super) const PROGRESS_OFFSET: usize = std::mem::offset_of!(Front, end);
const TAG: [u8; 8] = *b"RSCDmore";

impl Front {
    pub fn read(home: &Home) -> Result<Self> {
        let mut front = Self::new_zeroed();
        if let Some(file) = home.file_if_there(shared::FILE, Open::Read)? {
            file.read(0, front.as_mut_bytes()).doing("reading", shared::FILE)?;
        }
        if front.tag != TAG {
            (front.shortfall, front.boot_time) = (0, 0);
        }
        if front.layout == [0; 8] {
            front.end = 0;
        }
        Ok(front)
    }

    /// Zeros, unless it was left by the store with this salt.
    pub fn of_store(self, salt: u64) -> Self {
        if self.salt == salt { self } else { Self::new_zeroed() }
    }

    pub fn has_failed_sync(&self) -> bool {
        self.failed != 0
    }

    pub fn is_power(&self) -> bool {
        self.is_power != 0
    }

    /// How the store is open in other processes, if this one can join them.
    pub fn mode_in_use(&self, is_read_only: bool) -> Result<Mode> {
        let Self { salt, geometry, .. } = *self;
        let release = match self.layout {
            LAYOUT if geometry.is_sound() => {
                return Ok(Mode { salt, geometry, is_power: self.is_power(), is_read_only });
            }
            LAYOUT_OF_0_1 => &b"0.1"[..],
            _ => self.release.split(|&byte| byte == 0).next().unwrap_or_default(),
        };
        let cause = std::format!(
            "another version of rescind, {}, has the store open, and cannot share it with this one; close it there first",
            release.escape_ascii()
        );
        Err(Error::new(ErrorKind::Version, cause))
    }
}

/// The front, in the hands of the only process.
pub(super) struct OwnFront(Part<Front>);

impl OwnFront {
    pub fn new(carver: &Carver) -> Self {
        Self(carver.at(0, 1))
    }

    fn front(&mut self) -> &mut Front {
        // SAFETY: this process holds the gate and is alone, and its one thread is not in the log.
        unsafe { &mut self.0.locked()[0] }
    }

    /// Starts afresh, but for what a later open must still hear of if this one fails.
    pub fn reset(&mut self, mode: Mode, old: &Front) {
        self.front().layout = [0; 8];
        compiler_fence(SeqCst);
        let (Mode { salt, geometry, .. }, Front { failed, shortfall, boot_time, .. }) =
            (mode, *old);
        let is_power = mode.is_power.into();
        let front = self.front();
        *front = Front {
            salt,
            geometry,
            is_power,
            failed,
            tag: TAG,
            shortfall,
            boot_time,
            ..Front::new_zeroed()
        };
        let release = env!("CARGO_PKG_VERSION").as_bytes();
        front.release[..release.len()].copy_from_slice(release);
    }

    pub fn note_shortfall(&mut self, position: u64) {
        self.front().shortfall = position;
    }

    /// Lets others join.
    pub fn publish(&mut self, boot_time: u64) {
        (self.front().shortfall, self.front().boot_time) = (0, boot_time);
        compiler_fence(SeqCst);
        self.front().layout = LAYOUT;
    }
}
