//! Real kills at random moments: tellers move money between accounts, each kept both in a file and
//! in a page, and count their commits in the name of a file and in a staged tree. They do little
//! but call the store, so kills land inside its mutex, its leases, its checkpoints and its recovery.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use fastrand::Rng;
use rescind::ErrorKind;
use rescind::store::{Durability, Geometry, Options, Result, Scope, Store, Transaction};
use rescind::undo::{NewRecord, Record};

use crate::child::{Child, counters, counters_in, wait_until};
use crate::costs::{log_pages, pull_all};
use crate::place::{Place, SMALL, can, is_root, quiet};
use crate::setups::fresh_process;

const TELLERS: usize = 3;
const ACCOUNTS: u64 = 12;

/// What the tellers run in.
#[derive(Clone)]
enum Hiring {
    Forks,
    Containers,
    /// Every other one is this build of the tests, made with another C library.
    Beside(PathBuf),
}

struct Bank {
    place: Place,
    pages: File,
    options: Options,
    durability: Durability,
    hiring: Hiring,
    acknowledged: &'static [AtomicU64; TELLERS],
}

impl Bank {
    fn new(durability: Durability, hiring: &Hiring) -> Self {
        let place = Place::with(&["accounts/", "tellers/"]);
        (0..ACCOUNTS).for_each(|account| {
            fs::write(place.at(format!("accounts/{account}")), [0; 8]).unwrap()
        });
        for teller in 0..TELLERS {
            let drawer = place.at(format!("tellers/desk{teller}/drawer"));
            fs::create_dir_all(&drawer)
                .and_then(|()| fs::write(drawer.join("count"), "0"))
                .unwrap();
            fs::write(place.at(format!("tellers/{teller}.0")), "0").unwrap();
        }
        fs::write(place.at("pages"), [0; 8 * ACCOUNTS as usize]).unwrap();
        Self::at(place, durability, hiring.clone())
    }

    fn at(place: Place, durability: Durability, hiring: Hiring) -> Self {
        let pages = File::options().read(true).write(true).open(place.at("pages")).unwrap();
        let geometry = Geometry { segment_bytes: 16 << 10, checkpoint_bytes: 8 << 10, ..SMALL };
        let options = Options::default().durability(durability).geometry(geometry);
        let acknowledged = counters_in(&place.root.with_file_name("acknowledged"));
        Self { place, pages, options, durability, hiring, acknowledged }
    }

    fn open(&self) -> Store {
        rescind::open(&self.place.root, self.options.clone()).unwrap()
    }

    fn balance(&self, account: u64) -> i64 {
        let mut page = [0; 8];
        self.pages.read_exact_at(&mut page, 8 * account).unwrap();
        assert_eq!(
            fs::read(self.place.at(format!("accounts/{account}"))).unwrap(),
            page,
            "account {account}"
        );
        i64::from_le_bytes(page)
    }

    fn settle_pages(&self, store: &Store, scope: Scope) -> Result<()> {
        while let Some(batch) = store.pull(scope, 2)? {
            batch.records().iter().for_each(|image| {
                self.pages.write_all_at(image.payload(), 8 * image.keys()[0]).unwrap()
            });
            let count = batch.records().len();
            batch.confirm(count)?;
        }
        Ok(())
    }

    fn credit(
        &self,
        store: &Store,
        transaction: &mut Transaction,
        account: u64,
        amount: i64,
    ) -> Result<()> {
        // Owning the file is the host's lock on the page.
        let path = format!("accounts/{account}");
        transaction.setxattr(&path, b"user.last", &amount.to_le_bytes())?;
        self.settle_pages(store, Scope::Key(account))?;
        let before = self.balance(account);
        store.flush(transaction.append(NewRecord::page_image(
            &account,
            0,
            &before.to_le_bytes(),
        ))?)?;
        let after = (before + amount).to_le_bytes();
        self.pages.write_all_at(&after, 8 * account).unwrap();
        if amount % 3 == 0 {
            transaction.replace(&path, &after)
        } else {
            transaction.write(&path, 0, &after)
        }
    }

    /// Says whether it committed.
    fn transfer(&self, store: &Store, teller: usize, count: u64, rng: &mut Rng) -> Result<bool> {
        let (mut transaction, amount) = (store.begin()?, rng.i64(1..100));
        let (name, scratch) =
            (format!("tellers/{teller}.{}", count + 1), format!("tellers/scratch{teller}"));
        transaction.mkdir(&scratch, 0o755)?;
        self.credit(store, &mut transaction, rng.u64(..ACCOUNTS), amount)?;
        transaction.rename(format!("tellers/{teller}.{count}"), &name)?;
        transaction.write(&name, 0, (count + 1).to_string().as_bytes())?;
        self.credit(store, &mut transaction, rng.u64(..ACCOUNTS), -amount)?;
        transaction.rmdir(&scratch)?;
        let (desk, text) = (format!("tellers/desk{teller}"), (count + 1).to_string());
        if rng.bool() {
            let staged = transaction.stage(&desk)?;
            fs::create_dir(staged.join("drawer"))
                .and_then(|()| fs::write(staged.join("drawer/count"), text))
                .unwrap();
            transaction.publish(staged)?;
        } else {
            transaction.rmtree(format!("{desk}/drawer"))?;
            transaction.mkdir(format!("{desk}/drawer"), 0o755)?;
            let staged = transaction.stage_file(format!("{desk}/drawer/count"))?;
            fs::write(&staged, text).unwrap();
            transaction.publish(staged)?;
        }
        match rng.u8(..6) {
            0 | 1 => transaction.rollback(rng.bool()).map(|()| false),
            2 => transaction
                .prepare(&[teller as u8])
                .and_then(|()| store.commit_prepared(&[teller as u8]))
                .map(|()| true),
            _ => transaction.commit().map(|()| true),
        }
    }

    /// A dead teller's count: all that it acknowledged, and perhaps the commit that it was making.
    fn count_of(&self, store: &Store, teller: usize, rng: &mut Rng) -> u64 {
        let gid = [teller as u8];
        if store.prepared().unwrap().contains(&gid.to_vec()) {
            if rng.bool() {
                store.commit_prepared(&gid)
            } else {
                store.rollback_prepared(&gid, false)
            }
            .unwrap();
        }
        let acknowledged = self.acknowledged[teller].load(SeqCst);
        let is_there = |count: &u64| {
            let path = format!("tellers/{teller}.{count}");
            store.settle(&path).unwrap();
            self.place.at(&path).exists() && self.place.read(&path) == count.to_string()
        };
        let counts: Vec<u64> = (acknowledged..acknowledged + 2).filter(is_there).collect();
        assert_eq!(counts.len(), 1, "teller {teller} acknowledged {acknowledged}");
        let in_desk = format!("tellers/desk{teller}/drawer/count");
        store.settle(&in_desk).unwrap();
        assert_eq!(self.place.read(&in_desk), counts[0].to_string());
        self.acknowledged[teller].store(counts[0], SeqCst);
        counts[0]
    }

    fn hire(&self, teller: usize, rng: Rng) -> Child {
        match &self.hiring {
            Hiring::Containers => Child::contained(|| self.serve(teller, rng)),
            Hiring::Beside(program) if teller.is_multiple_of(2) => {
                let mut command = fresh_process(program, "kills::teller");
                let is_power = u8::from(self.durability == Durability::Power);
                command.env("RESCIND_TELLER", format!("{teller} {} {is_power}", rng.get_seed()));
                command.env("RESCIND_BANK", &self.place.root);
                Child::start(|| panic!("{}", command.exec()))
            }
            _ => Child::start(|| self.serve(teller, rng)),
        }
    }

    fn serve(&self, teller: usize, mut rng: Rng) {
        let store = self.open();
        let mut count = self.count_of(&store, teller, &mut rng);
        loop {
            let drained =
                if rng.u8(..8) == 0 { self.settle_pages(&store, Scope::Any) } else { Ok(()) };
            match drained.and_then(|()| self.transfer(&store, teller, count, &mut rng)) {
                Ok(committed) => count += u64::from(committed),
                Err(error)
                    if matches!(
                        error.kind(),
                        ErrorKind::Conflict
                            | ErrorKind::NotReady
                            | ErrorKind::UndoPending
                            | ErrorKind::Full
                    ) =>
                {
                    std::thread::yield_now();
                }
                Err(error) => panic!("{error}"),
            }
            self.acknowledged[teller].store(count, SeqCst);
        }
    }

    fn audit(&self, store: &Store, rng: &mut Rng) {
        for teller in 0..TELLERS {
            self.count_of(store, teller, rng);
        }
        wait_until(|| self.settle_pages(store, Scope::Any).is_ok());
        store.drain().unwrap();
        assert_eq!((0..ACCOUNTS).map(|account| self.balance(account)).sum::<i64>(), 0);
        assert_eq!(
            self.place.tree().0.len(),
            3 + 4 * TELLERS + ACCOUNTS as usize,
            "{:?}",
            self.place.tree().0.keys()
        );
        assert_eq!(store.unfinished().unwrap(), []);
        assert_eq!((store.kept().unwrap(), self.place.own_names("hold-")), (vec![], vec![]));
        store.verify().unwrap();
    }

    /// Kills tellers one at a time, and then all at once. Returns how many kills that was.
    fn shift(&self, rng: &mut Rng) -> usize {
        // While a handle stays open there is no recovery, and the living clear up after the dead.
        let (watcher, singly) = (rng.bool().then(|| self.open()), rng.usize(..10));
        let pause = |rng: &mut Rng| std::thread::sleep(Duration::from_micros(rng.u64(..4000)));
        let mut tellers: Vec<_> =
            (0..TELLERS).map(|teller| Some(self.hire(teller, rng.fork()))).collect();
        for _ in 0..singly {
            pause(rng);
            let teller = rng.usize(..TELLERS);
            tellers[teller].take().unwrap().kill();
            tellers[teller] = Some(self.hire(teller, rng.fork()));
        }
        if singly != 0 {
            let total = || self.acknowledged.iter().map(|count| count.load(SeqCst)).sum::<u64>();
            let before = total();
            wait_until(|| total() > before);
        }
        pause(rng);
        tellers.into_iter().flatten().for_each(Child::kill);
        if rng.u8(..4) != 0 {
            self.audit(&watcher.unwrap_or_else(|| self.open()), rng);
        }
        singly + TELLERS
    }
}

/// A process that only appends, or only confirms, is inside the shared mutex most of the time.
fn kill_an_appender_and_a_drainer(place: &Place, done: &[AtomicU64; 2], rng: &mut Rng) -> usize {
    let options = quiet().geometry(Geometry { segment_bytes: 4 << 10, ..SMALL });
    let open = || rescind::open(&place.root, options.clone()).unwrap();
    let (watcher, keys, [appended, confirmed]) =
        (rng.bool().then(open), rng.choice([3, 500, u64::MAX]).unwrap(), done);
    done.iter().for_each(|count| count.store(0, SeqCst));
    let appender = Child::start(|| {
        let mut transaction = open().begin().unwrap();
        for number in 0u64.. {
            transaction
                .append(NewRecord::host(256, &[number % keys], &number.to_le_bytes()))
                .unwrap();
            appended.store(number + 1, SeqCst);
        }
    });
    wait_until(|| appended.load(SeqCst) > 20);
    appender.kill();
    let number_of = |record: &Record<'_>| u64::from_le_bytes(record.payload().try_into().unwrap());
    let drainer = Child::start(|| {
        let store = open();
        while let Some(batch) = store.pull(Scope::Any, 1).unwrap() {
            let number = number_of(&batch.records()[0]);
            batch.confirm(1).unwrap();
            confirmed.store(number + 1, SeqCst);
        }
        std::thread::sleep(Duration::MAX);
    });
    wait_until(|| confirmed.load(SeqCst) != 0);
    drainer.kill();

    // What is left is every number below the last confirmed, or below the one being confirmed.
    let (store, mut left) = (watcher.unwrap_or_else(open), Vec::new());
    assert!(confirmed.load(SeqCst) <= appended.load(SeqCst) + 1);
    for scope in [Scope::Key(rng.u64(..20)), Scope::Key(rng.u64(..20)), Scope::Any] {
        while let Some(batch) = store.pull(scope, 64).unwrap() {
            let count = batch.records().len();
            left.extend(batch.records().iter().map(number_of));
            batch.confirm(count).unwrap();
        }
        if let Scope::Key(key) = scope {
            let expected =
                (0..confirmed.load(SeqCst).saturating_sub(2)).filter(|number| number % keys == key);
            assert!(
                expected.count() <= left.iter().filter(|&number| number % keys == key).count(),
                "key {key} is not settled"
            );
        }
    }
    left.sort_unstable();
    let stray = left.iter().zip(0..).find(|&(&number, at)| number != at);
    assert!(
        [1, 2].contains(&confirmed.load(SeqCst).wrapping_sub(left.len() as u64)) && stray.is_none(),
        "{keys} keys, {appended:?} appended, {confirmed:?} confirmed, {} left, {stray:?} out of place",
        left.len()
    );
    assert_eq!(store.unfinished().unwrap(), []);
    store.verify().unwrap();
    2
}

fn kill_until(seed: u64, hiring: &Hiring, mut is_done: impl FnMut(usize) -> bool) -> usize {
    let (mut rng, mut kills) = (Rng::with_seed(seed), 0);
    let banks = [Durability::Process, Durability::Process, Durability::Power]
        .map(|level| Bank::new(level, hiring));
    let (place, done) = (Place::new(), counters());
    while !is_done(kills) {
        kills += kill_an_appender_and_a_drainer(&place, done, &mut rng);
        kills += rng.choice(&banks).unwrap().shift(&mut rng);
    }
    banks.iter().for_each(|bank| bank.audit(&bank.open(), &mut rng));
    kills
}

#[test]
fn nothing_is_lost_when_one_process_or_all_are_killed() {
    kill_until(1, &Hiring::Forks, |kills| kills >= 500);
}

fn has_containers() -> bool {
    can(
        is_root()
            && Command::new("unshare")
                .args(["-pf", "true"])
                .status()
                .is_ok_and(|run| run.success()),
        "PID namespaces",
    )
}

#[test]
fn nothing_is_lost_when_each_is_process_1_of_its_own_container() {
    if has_containers() {
        kill_until(2, &Hiring::Containers, |kills| kills >= 300);
    }
}

/// Two append, and so hold the mutex most of the time, while a third is killed as it waits for it.
#[test]
fn a_waiter_that_is_killed_in_a_container_frees_no_ones_mutex() {
    let (place, counts) = (Place::new(), counters::<3>());
    let open = || rescind::open(&place.root, quiet().geometry(SMALL)).unwrap();
    let appender = |number: usize| {
        let before = counts[number].load(SeqCst);
        let child = Child::contained(|| {
            let store = open();
            loop {
                log_pages(&store, (0..20).map(|key| (number as u64) << 32 | key)).commit().unwrap();
                counts[number].fetch_add(1, SeqCst);
            }
        });
        wait_until(|| counts[number].load(SeqCst) > before);
        child
    };
    if has_containers() {
        let (store, steady) = (open(), [0, 1].map(appender));
        for _ in 0..60 {
            appender(2).kill();
            pull_all(&store, Scope::Any);
        }
        store.verify().unwrap();
        steady.into_iter().for_each(Child::kill);
    }
}

#[test]
#[ignore = "`make test-musl` runs it"]
fn nothing_is_lost_beside_a_build_with_another_c_library() {
    let program =
        std::env::var_os("RESCIND_OTHER_BUILD").expect("RESCIND_OTHER_BUILD names no program");
    kill_until(3, &Hiring::Beside(program.into()), |kills| kills >= 1000);
}

#[test]
#[ignore = "another test runs it"]
fn teller() {
    let numbers = std::env::var("RESCIND_TELLER").unwrap();
    let [teller, seed, is_power] =
        numbers.split(' ').map(|number| number.parse().unwrap()).collect::<Vec<u64>>()[..]
    else {
        panic!("{numbers}")
    };
    let place = Place::existing(std::env::var_os("RESCIND_BANK").unwrap().into());
    let durability = if is_power == 1 { Durability::Power } else { Durability::Process };
    Bank::at(place, durability, Hiring::Forks).serve(teller as usize, Rng::with_seed(seed));
}

/// Takes a fifth of the time, and leaves the rest to the simulator.
#[test]
#[ignore = "`make soak` runs it"]
fn soak() {
    let (start, seconds) = (
        Instant::now(),
        std::env::var("RESCIND_SOAK_SECONDS").map_or(10, |text| text.parse().unwrap()),
    );
    let kills = kill_until(
        fastrand::u64(..),
        if has_containers() { &Hiring::Containers } else { &Hiring::Forks },
        |_| start.elapsed() >= Duration::from_secs(seconds) / 5,
    );
    println!("{kills} real kills: nothing lost");
}
