//! A host for the calls that apply records. It checks the rules of its callbacks, and fails on cue.

use fastrand::Rng;
use rescind::undo::{Host, NewRecord, Record};
use rescind::{Error, ErrorKind, Line};

pub const PAGE_BYTES: usize = 1100;

#[derive(Clone)]
pub struct Pages {
    pub bytes: Vec<[u8; PAGE_BYTES]>,
    pub locks: usize,
    /// How many more calls of `lock` and `undo` succeed.
    pub patience: usize,
    locked: Option<u64>,
}

impl Pages {
    pub fn new(count: usize) -> Self {
        Self { bytes: vec![[0; PAGE_BYTES]; count], locks: 0, patience: usize::MAX, locked: None }
    }

    /// Changes a page if `log` takes the record. A rotation is the host's own kind, which no image
    /// may cross and which must not be undone twice.
    pub fn change(
        &mut self,
        page: u64,
        random: &mut Rng,
        log: impl FnOnce(NewRecord<'_>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let (bytes, start) = (&mut self.bytes[page as usize], random.usize(..4) * 20);
        if random.u8(..8) == 0 {
            log(NewRecord::host(256, &[page], &[start as u8 + 1]))?;
            bytes.rotate_left(start + 1);
        } else {
            let end = [start, start + 30, random.usize(start..300), PAGE_BYTES][random.usize(..4)];
            log(NewRecord::page_image(&page, start as u32, &bytes[start..end]))?;
            random.fill(&mut bytes[start..end]);
        }
        Ok(())
    }

    fn enter(&mut self) -> Result<(), Error> {
        assert_eq!(self.locked, None);
        self.patience = self.patience.checked_sub(1).ok_or(ErrorKind::Io)?;
        Ok(())
    }
}

impl Host for Pages {
    type Error = Error;

    fn locate(&mut self, page: u64) -> *const u8 {
        assert_eq!(self.locked, None);
        // Null for page 0, and wild for the rest.
        std::ptr::without_provenance(page as usize * 4096)
    }

    fn lock(&mut self, page: u64) -> Result<&mut [u8], Error> {
        self.enter()?;
        (self.locked, self.locks) = (Some(page), self.locks + 1);
        Ok(&mut self.bytes[page as usize])
    }

    fn unlock(&mut self, page: u64) {
        assert_eq!(self.locked.take(), Some(page));
    }

    fn undo(&mut self, record: &Record<'_>) -> Result<(), Error> {
        self.enter()?;
        for &page in record.keys() {
            self.bytes[page as usize].rotate_right(record.payload()[0].into());
        }
        Ok(())
    }
}

pub fn bytes_of(memory: &mut [Line]) -> &mut [u8] {
    // SAFETY: lines are plain bytes.
    unsafe { std::slice::from_raw_parts_mut(memory.as_mut_ptr().cast(), size_of_val(memory)) }
}
