//! Taking keys one record at a time, for work that is not a batch of operations.

use super::planner::Guard;
use super::round::{Round, Work};
use crate::files::paths::resolve::{Found, Purpose, Stop, resolve};
use crate::files::undo::undoer;
use crate::os::error::Result;

impl Work<'_> {
    /// Plans until no key is in the way. A plan gives `None` if it proved to be out of date. `settle`
    /// may do more than the key that it is given.
    pub fn attempt<T>(
        &mut self,
        settle: impl Fn(u64) -> Option<Result<()>>,
        mut plan: impl FnMut(&mut Self) -> Result<Option<T>, Stop>,
    ) -> Result<T> {
        let outcome = (|| loop {
            self.writer.start_watch();
            match plan(self) {
                Ok(Some(done)) => return Ok(done),
                Err(Stop::Settle(key)) => {
                    settle(key).unwrap_or_else(|| undoer::settle(self.site, key))?
                }
                Err(Stop::Wait(blocked)) => self.writer.wait(&blocked)?,
                Err(Stop::Failed(error)) => return Err(error),
                Ok(None) | Err(Stop::Round | Stop::Stage) => {}
            }
        })();
        self.writer.leave_line();
        outcome
    }

    /// Watches a key, and says whether it is the transaction's own. Stops if it is another's.
    pub fn check(&mut self, key: u64) -> Result<bool, Stop> {
        Guard { site: self.site, writer: self.writer, round: &Round::new(true) }.check(key)
    }

    /// Follows a path, with every key on the way checked.
    pub fn resolve(&mut self, path: &[u8]) -> Result<Found, Stop> {
        let mut guard = Guard { site: self.site, writer: self.writer, round: &Round::new(true) };
        let check = &mut |key| guard.check(key).map(drop);
        let directories = &mut self.session.directories;
        resolve(self.site.root, directories, (path, true), Purpose::Change(None), check)
    }
}
