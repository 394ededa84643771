//! Processes that wait for each other, interleaved at every call, stopped, killed and cut off.
//!
//! Each transaction reads a few files, and adds its own letter to each. So a file must hold the
//! letters of just the transactions that committed, and a lost update shows as a missing letter.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use rescind::ErrorKind;
use rescind::store::{Durability, Geometry, Result, Store, Transaction};

use crate::disk::{Machine, Sim};
use crate::recovery::Setting;
use crate::turns::Process;

const PATHS: [&str; 4] = ["a", "d/b", "d/c", "d/e/f"];
const FOR_EVER: Duration = Duration::from_secs(1 << 30);

#[derive(Clone, Default)]
struct History {
    /// The paths of each transaction that began to commit, and whether that was acknowledged.
    commits: BTreeMap<u8, (Vec<&'static str>, bool)>,
    letters: u8,
    deadlocks: u32,
    timeouts: u32,
}

fn add_letter(transaction: &mut Transaction, path: &str, letter: u8, rng: &mut Rng) -> Result<()> {
    let old = match transaction.read(path) {
        Err(error) if error.errno() == Some(libc::ENOENT) => {
            return transaction.create(path, &[letter], 0o644);
        }
        old => old?,
    };
    match rng.u8(..3) {
        0 => transaction.write(path, old.len() as u64, &[letter]),
        1 => transaction.replace(path, &[&old[..], &[letter]].concat()),
        _ => transaction
            .unlink(path)
            .and_then(|()| transaction.create(path, &[&old[..], &[letter]].concat(), 0o644)),
    }
}

fn transact(store: &Store, history: &Mutex<History>, rng: &mut Rng) -> Result<()> {
    let (mut transaction, mut paths) = (store.begin()?, PATHS.to_vec());
    let timeout =
        rng.choice([FOR_EVER, FOR_EVER, Duration::from_millis(100), Duration::ZERO]).unwrap();
    transaction.set_timeout(timeout)?;
    rng.shuffle(&mut paths);
    paths.truncate(rng.usize(1..4));
    history.lock().unwrap().letters += 1;
    let letter = history.lock().unwrap().letters;
    let mut work = || {
        paths.iter().try_for_each(|path| add_letter(&mut transaction, path, letter, rng))?;
        match rng.u8(..8) {
            0 => transaction.chmod("d", 0o700 + rng.u32(..8)),
            1 => transaction.rename("d/e", "d/g").and_then(|()| transaction.rename("d/g", "d/e")),
            _ => Ok(()),
        }
    };
    match work().map_err(|error| (error.kind(), error)) {
        Err((ErrorKind::Deadlock, _)) => history.lock().unwrap().deadlocks += 1,
        Err((ErrorKind::Conflict | ErrorKind::NotReady, _)) if timeout != FOR_EVER => {
            history.lock().unwrap().timeouts += 1
        }
        Err((_, error)) => return Err(error),
        Ok(()) if rng.u8(..4) == 0 => transaction.rollback(timeout == FOR_EVER && rng.bool())?,
        Ok(()) => {
            transaction.set_timeout(FOR_EVER)?;
            history.lock().unwrap().commits.insert(letter, (paths, false));
            transaction.commit()?;
            history.lock().unwrap().commits.get_mut(&letter).unwrap().1 = true;
        }
    }
    Ok(())
}

fn judge(setting: Setting, sim: &Sim, history: &History) {
    let store = setting.open(sim).unwrap();
    let mut reader = store.begin().unwrap();
    let files = PATHS.map(|path| reader.read(path).unwrap_or_default());
    for letter in 1..=history.letters {
        let count = |file: &Vec<u8>| file.iter().filter(|&&found| found == letter).count();
        let (paths, is_acknowledged) = history.commits.get(&letter).cloned().unwrap_or_default();
        let (found, expected) =
            (files.each_ref().map(count), PATHS.map(|path| usize::from(paths.contains(&path))));
        assert!(
            found == expected || (found == [0; 4] && !is_acknowledged),
            "letter {letter} of {paths:?} in {files:?}"
        );
    }
    drop(reader);
    store.drain().and_then(|()| store.verify()).unwrap();
    assert_eq!((store.unfinished().unwrap(), sim.state().holds()), (vec![], vec![]));
}

pub fn run(seed: u64) -> [u32; 3] {
    let (mut rng, sim, history) =
        (Rng::with_seed(seed), Sim::new(seed), Arc::<Mutex<History>>::default());
    let durability = rng.choice([Durability::Power, Durability::Process]).unwrap();
    let geometry = Geometry {
        segment_bytes: 4096,
        checkpoint_bytes: 2048,
        transactions: 64,
        first_buckets: 1,
    };
    let setting = Setting { durability, geometry };
    crate::host::Host::open(&sim, true);
    let mut first = setting.open(&sim).unwrap().begin().unwrap();
    first
        .mkdir("d", 0o755)
        .and_then(|()| first.mkdir("d/e", 0o755))
        .and_then(|()| first.commit())
        .unwrap();
    let start = |mut rng: Rng| {
        let (sim, history) = (sim.clone(), history.clone());
        Process::start(move || {
            let store = setting.open(&sim).unwrap();
            for _ in 0..5 {
                transact(&store, &history, &mut rng)
                    .unwrap_or_else(|error| panic!("seed {seed}: {error}"));
                store.step(rng.usize(..4)).unwrap();
            }
        })
    };
    let (mut processes, mut kills): (Vec<_>, _) = ((0..4).map(|_| start(rng.fork())).collect(), 0);
    for turn in 0.. {
        assert!(turn < 100_000, "seed {seed}: a wait never ends");
        // The last is all but stopped.
        let at = rng.usize(..processes.len() * 8 - 7) / 8;
        if !(0..rng.u8(1..8)).all(|_| processes[at].step()) {
            processes.swap_remove(at).join();
        } else if kills < 2 && rng.u16(..400) == 0 {
            let victim = std::mem::replace(&mut processes[at], start(rng.fork()));
            sim.state().machine.locks.retain(|lock| Some(lock.0) != victim.lock_file);
            victim.kill();
            kills += 1;
        } else if rng.u8(..100) == 0 {
            judge(
                setting,
                &sim.after(*rng.choice(setting.crashes()).unwrap()),
                &history.lock().unwrap(),
            );
            rng.shuffle(&mut processes);
        }
        if processes.is_empty() {
            break;
        }
    }
    let history = history.lock().unwrap();
    judge(setting, &sim, &history);
    crate::trace_end(&sim);
    // A killed process's thread never ends, and would keep this disk in memory for the whole soak.
    sim.state().machine = Machine::new();
    [history.deadlocks, history.timeouts, kills]
}

#[test]
fn interleaved_writers_lose_no_update_and_every_wait_ends() {
    let seeds = crate::number_in("RESCIND_SEED").map_or(0..40, |seed| seed..seed + 1);
    let counts =
        seeds.map(run).fold([0; 3], |sum, counts| [0, 1, 2].map(|at| sum[at] + counts[at]));
    assert!(counts.iter().all(|&count| count > 10), "deadlocks, timeouts and kills: {counts:?}");
}
