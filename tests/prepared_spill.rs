//! The spill file: its bytes, what it carries from one checkpoint to the next, and damage.

use rescind::prepared::spill::{HEADER_BYTES, RECORD_BYTES, Reader, Writer};
use rescind::prepared::{Entry, Stage, Table};
use rescind::{Error, ErrorKind, Line, Region};
use xxhash_rust::xxh3::xxh3_64_with_seed;

fn memory() -> Vec<Line> {
    vec![Line::ZERO; Line::count(Table::size(8).unwrap())]
}

fn table_in(memory: &mut [Line]) -> Table<'_> {
    Table::init(Region::new(memory), 8, 1).unwrap()
}

fn state_of(xid: u64) -> Vec<u8> {
    format!("state of {xid}").into_bytes()
}

fn checkpoint(table: &mut Table<'_>, redo: u64, previous: Option<&[u8]>) -> Result<Vec<u8>, Error> {
    let mut file = vec![0; 4096];
    let mut checkpoint = table.checkpoint_begin(redo)?;
    let mut writer = Writer::begin(&mut file, redo, table, previous.map(Reader::new).transpose()?)?;
    while let Some(entry) = table.checkpoint_next(&mut checkpoint)? {
        writer.append(entry, &state_of(entry.xid))?;
    }
    let size_bytes = writer.finish();
    file.truncate(size_bytes);
    table.checkpoint_confirm(checkpoint)?;
    Ok(file)
}

fn file_of(entries: &[Entry<'_>]) -> Vec<u8> {
    let mut memory = memory();
    let mut table = table_in(&mut memory);
    entries.iter().for_each(|&entry| table.add(entry).unwrap());
    checkpoint(&mut table, 100, None).unwrap()
}

fn xids_in(file: &[u8]) -> Vec<u64> {
    let records = Reader::new(file).unwrap().records().map(Result::unwrap);
    records
        .inspect(|record| assert_eq!(record.state, state_of(record.entry.xid)))
        .map(|record| record.entry.xid)
        .collect()
}

#[test]
fn the_bytes_are_those_that_the_docs_give() {
    let words =
        |words: &[u64]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>();
    let header = [b"rscdSPIL".to_vec(), words(&[1, 100, 1, 100])].concat();
    let record = [words(&[7, 10, 20, 2 | 10 << 32]), b"ab".to_vec(), state_of(7)].concat();
    let checksums = [xxh3_64_with_seed(&header, 0), xxh3_64_with_seed(&record, 100 ^ 48 << 32)];
    assert_eq!(
        file_of(&[Entry::new(7, b"ab", 10, 20)]),
        [header, words(&checksums), record].concat()
    );
}

#[test]
fn a_file_keeps_open_entries_and_forgets_finished_ones() {
    let mut memory = memory();
    let mut table = table_in(&mut memory);
    table.add(Entry::new(1, b"a", 10, 20)).unwrap();
    table.add(Entry::new(2, b"b", 20, 30)).unwrap();
    let first = checkpoint(&mut table, 30, None).unwrap();
    table.remove(1).unwrap();
    table.add(Entry::new(3, b"a", 40, 50)).unwrap();
    assert_eq!(checkpoint(&mut table, 50, None).unwrap_err().kind(), ErrorKind::NotFound);
    let second = checkpoint(&mut table, 50, Some(&first)).unwrap();
    assert_eq!((xids_in(&first), xids_in(&second)), (vec![1, 2], vec![2, 3]));
    let stale = checkpoint(&mut table, 60, Some(&first));
    assert_eq!(stale.unwrap_err().kind(), ErrorKind::NotFound);
}

#[test]
fn an_entry_in_both_the_file_and_the_log_appears_once() {
    let later = Entry::new(5, b"g", 30, 40);
    let file = file_of(&[later]);
    let mut memory = memory();
    let mut table = table_in(&mut memory);
    table.load(Reader::new(&file).unwrap()).unwrap();
    table.replay(Entry::new(4, b"g", 10, 20)).unwrap();
    table.remove(4).unwrap();
    table.replay(later).unwrap();
    assert_eq!(table.count(), Ok(1));
    assert_eq!(table.find_gid(b"g"), Ok(Some(Entry { stage: Stage::Spilled, ..later })));
    let impostor = table.replay(Entry::new(5, b"g", 50, 60));
    assert_eq!(impostor.unwrap_err().kind(), ErrorKind::DuplicateXid);
    assert_eq!(table.load(Reader::new(&file).unwrap()).unwrap_err().kind(), ErrorKind::State);
}

#[test]
fn the_oldest_xid_is_right_across_two_to_the_32() {
    let (low, high) = (u64::from(u32::MAX) - 1, (1 << 32) + 3);
    let file = file_of(&[Entry::new(high, b"a", 10, 20), Entry::new(low, b"b", 20, 30)]);
    let mut memory = memory();
    let mut table = table_in(&mut memory);
    table.load(Reader::new(&file).unwrap()).unwrap();
    let summary = table.summarize().unwrap();
    assert_eq!((summary.oldest_xid, summary.oldest_position), (Some(low), None));
    table.remove(low).unwrap();
    assert_eq!(table.summarize().unwrap().oldest_xid, Some(high));
}

#[test]
fn any_damage_is_placed_and_loads_nothing() {
    let file = file_of(&[Entry::new(1, b"a", 10, 20), Entry::new(2, b"", 20, 30)]);
    let second = HEADER_BYTES + RECORD_BYTES + 1 + state_of(1).len();
    let mut memory = memory();
    let mut table = table_in(&mut memory);
    let mut place = |bytes: &[u8]| {
        let error = Reader::new(bytes).and_then(|reader| table.load(reader)).unwrap_err();
        assert_eq!((table.count(), table.find_xid(1)), (Ok(0), Ok(None)));
        error.offset().unwrap() as usize
    };
    for bit in 0..file.len() * 8 {
        let mut flipped = file.clone();
        flipped[bit / 8] ^= 1 << (bit % 8);
        let expected = [second, HEADER_BYTES, 0].into_iter().find(|&start| start <= bit / 8);
        assert_eq!(Some(place(&flipped)), expected);
    }
    for size in 0..file.len() {
        assert_eq!(place(&file[..size]), size);
    }
    assert_eq!(place(&[&file[..], &[0]].concat()), file.len());
    let swapped = [&file[..HEADER_BYTES], &file[second..], &file[HEADER_BYTES..second]].concat();
    assert_eq!(place(&swapped), HEADER_BYTES);
}

#[test]
fn a_writer_can_move_to_a_larger_buffer() {
    let (mut memory, mut file) = (memory(), vec![0; HEADER_BYTES]);
    let table = table_in(&mut memory);
    let entry = Entry::new(1, b"a", 10, 20);
    let mut writer = Writer::begin(&mut file, 100, &table, None).unwrap();
    assert_eq!(writer.append(entry, &state_of(1)).unwrap_err().kind(), ErrorKind::TooSmall);
    assert_eq!(Reader::new(&file).unwrap_err().kind(), ErrorKind::Damaged);
    file.resize(HEADER_BYTES + RECORD_BYTES + 1 + state_of(1).len(), 0);
    let mut writer = Writer::resume(&mut file).unwrap();
    writer.append(entry, &state_of(1)).unwrap();
    writer.finish();
    assert_eq!(file, file_of(&[entry]));
    assert_eq!(Writer::resume(&mut file).unwrap_err().kind(), ErrorKind::State);
}

#[test]
fn a_state_has_a_limit() {
    // Never touched, so it takes no memory.
    let (mut memory, mut file, state) = (memory(), vec![0; HEADER_BYTES], vec![0; 1 << 32]);
    let mut writer = Writer::begin(&mut file, 100, &table_in(&mut memory), None).unwrap();
    let mut refusal = |state| writer.append(Entry::new(1, b"a", 10, 20), state).unwrap_err().kind();
    assert_eq!((refusal(&state[1..]), refusal(&state)), (ErrorKind::TooSmall, ErrorKind::Limit));
}
