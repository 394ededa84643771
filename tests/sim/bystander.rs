//! A second thread that is slow over a checkpoint, so that other work happens in the middle of one.
//! Only one thread runs at a time, so a seed still replays.

use std::cell::RefCell;
use std::rc::{Rc, Weak};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::JoinHandle;

use rescind::store::Transaction;
use rescind::undo::NewRecord;

use crate::host::{KIND_PAGES, PAGES};

struct Baton {
    give: Sender<()>,
    take: Receiver<()>,
}

impl Baton {
    /// Lets the other thread run, and says whether it handed back.
    fn pass(&self) -> bool {
        self.give.send(()).is_ok() && self.take.recv().is_ok()
    }
}

thread_local! {
    /// The bystander's own, and whether it has ever paused.
    static BATON: RefCell<(Option<Baton>, bool)> = const { RefCell::new((None, false)) };
    /// The run's own.
    static OF_THE_RUN: RefCell<Weak<Baton>> = const { RefCell::new(Weak::new()) };
}

/// On the bystander's thread, lets the run go on until it is resumed.
pub fn pause() {
    BATON.with_borrow_mut(|(baton, has_paused)| {
        *has_paused = baton.as_ref().map(Baton::pass).is_some()
    });
}

/// On the run's thread, lets a bystander go on, and says whether it has paused again. One that
/// paused while building the index has the mutex.
pub fn give_way() -> bool {
    OF_THE_RUN.with_borrow(Weak::upgrade).is_some_and(|baton| baton.pass())
}

/// Dropping it lets it finish.
pub struct Bystander(Option<(Rc<Baton>, JoinHandle<()>)>);

impl Bystander {
    /// Appends records that change nothing, until one of them has begun a checkpoint.
    pub fn start(mut transaction: Transaction) -> Self {
        let ((give, its_take), (its_give, take)) = (channel(), channel());
        let thread = std::thread::spawn(move || {
            BATON.set((Some(Baton { give: its_give, take: its_take }), false));
            let record = NewRecord::host(KIND_PAGES, &[PAGES as u64], &[]);
            while !BATON.with_borrow(|baton| baton.1) && transaction.append(record).is_ok() {}
            // The run hears of an injected failure from its own next call.
            let _ = transaction.commit();
        });
        let _ = take.recv();
        let baton = Rc::new(Baton { give, take });
        OF_THE_RUN.set(Rc::downgrade(&baton));
        Self(Some((baton, thread)))
    }

    /// Says whether it has more to do.
    pub fn resume(&self) -> bool {
        self.0.as_ref().is_some_and(|(baton, _)| baton.pass())
    }
}

impl Drop for Bystander {
    fn drop(&mut self) {
        let (baton, thread) = self.0.take().unwrap();
        drop(baton);
        thread.join().unwrap();
    }
}
