import copy
import csv
import gc
import mmap
import random
import struct
import unittest
from array import array
from pathlib import Path

import rescind
from rescind.pool import DropDatabase, DropRelation, Index, Layout, Truncate, scan

DATA = Path(__file__).parents[3] / "tests" / "data"
PAIRS = Layout(stride=8, relation=0, block=4)


def matches(tag, target):
    tablespace, database, relation, fork, block = tag
    if isinstance(target, DropDatabase):
        return database == target.database
    if (tablespace, database, relation) != (target.tablespace, target.database, target.relation):
        return False
    return isinstance(target, DropRelation) or block >= target.first_blocks.get(fork, 1 << 32)


def expected(tags, targets):
    return sorted(buffer for buffer, tag in tags.items() if any(matches(tag, t) for t in targets))


def real_pool(server):
    with open(DATA / f"{server}.buffercache.csv") as listing:
        rows = [[int(field) for field in row] for row in list(csv.reader(listing))[1:] if all(row)]
    return (DATA / f"{server}.descriptors").read_bytes(), {row[0]: row[1:] for row in rows}


def random_targets(rng, tags):
    choices = []
    for tag in rng.sample(list(tags.values()), 3):
        cut = Truncate(*tag[:3], {0: tag[4], 1: 2, 2: 0})
        choices += [cut, cut, DropRelation(*tag[:3]), DropDatabase(tag[1])]
    return rng.sample(choices, rng.randrange(4))


class Answers(unittest.TestCase):
    def test_real_pools_agree_with_the_servers_listing(self):
        rng = random.Random(1)
        for server in ("postgres15", "postgres18"):
            descriptors, tags = real_pool(server)
            index = Index(descriptors, Layout.POSTGRES)
            for _ in range(40):
                targets = random_targets(rng, tags)
                answer = expected(tags, targets)
                self.assertEqual(scan(descriptors, Layout.POSTGRES, iter(targets)), answer)
                self.assertEqual(index.scan(targets), answer)

    def test_the_index_follows_updates(self):
        rng = random.Random(2)
        descriptors, tags = real_pool("postgres18")
        descriptors, donors = bytearray(descriptors), list(tags.values())
        index = Index(descriptors, Layout.POSTGRES)
        for _ in range(30):
            for buffer in rng.sample(range(4096), 100):
                tags[buffer] = rng.choice(donors)
                struct.pack_into("=5I", descriptors, 64 * buffer, *tags[buffer])
                index.update(buffer)
            index.verify()
            targets = random_targets(rng, tags)
            self.assertEqual(index.scan(targets), expected(tags, targets))

    def test_verify_names_the_buffer(self):
        descriptors = array("I", [7, 0, 7, 1])
        index = Index(descriptors, PAIRS)
        descriptors[2] = 8
        with self.assertRaisesRegex(rescind.Error, "buffer 1 "):
            index.verify()

    def test_any_buffer_object_serves(self):
        words = array("I", [7, 0, 9, 0, 7, 0xFFFFFFFF, 7, 1])
        with mmap.mmap(-1, 32) as mapped:
            mapped.write(words)
            for descriptors in (words, bytes(words), bytearray(words), memoryview(words), mapped):
                self.assertEqual(scan(descriptors, PAIRS, [DropRelation(1, 2, 7)]), [0, 3])
        self.assertEqual(scan(b"", PAIRS, [DropDatabase(0)]), [])
        self.assertEqual(Index(b"", PAIRS).scan([DropRelation(0, 0, 0)]), [])

    def test_long_answers_and_ranges(self):
        descriptors, targets = bytes(8 * 8192), [DropRelation(0, 0, 0)]
        self.assertEqual(scan(descriptors, PAIRS, targets), list(range(8192)))
        self.assertEqual(scan(descriptors, PAIRS, targets, start=5, stop=8), [5, 6, 7])
        self.assertEqual(Index(descriptors, PAIRS).scan(targets, start=8190), [8190, 8191])


class Misuse(unittest.TestCase):
    def test_bad_values_raise(self):
        for call in (
            lambda: Layout(stride=0, relation=0, block=4),
            lambda: Layout(stride=8, relation=2, block=4),
            lambda: Layout(stride=8, relation=0, block=8),
            lambda: Layout(stride=8, relation=0, block=0),
            lambda: DropRelation(0, 0, 1 << 32),
            lambda: Truncate(0, 0, 0, {-1: 0}),
            lambda: scan(bytes(12), PAIRS, []),
            lambda: scan(memoryview(bytes(9))[1:], PAIRS, []),
            lambda: scan(memoryview(bytes(16))[::2], PAIRS, []),
            lambda: scan(bytes(8), PAIRS, [], start=2, stop=1),
            lambda: Index(bytes(8), PAIRS).update(1),
            lambda: Index(bytes(8), PAIRS).update(-1),
        ):
            self.assertRaises(ValueError, call)

    def test_bad_types_raise(self):
        for call in (
            lambda: Layout(stride=8, relation=None, block=4),
            lambda: DropDatabase("5"),
            lambda: Truncate(0, 0, 0, [1]),
            lambda: scan("text", PAIRS, []),
            lambda: scan(bytes(8), None, []),
            lambda: scan(bytes(8), PAIRS, [(0, 0, 7)]),
            lambda: scan(bytes(8), PAIRS, DropDatabase(0)),
            lambda: copy.copy(Index(bytes(8), PAIRS)),
        ):
            self.assertRaises(TypeError, call)

    def test_descriptors_stay_put_while_in_use(self):
        descriptors = bytearray(80)

        def shrinking_targets():
            descriptors.clear()
            yield DropDatabase(0)

        self.assertRaises(BufferError, scan, descriptors, PAIRS, shrinking_targets())
        index = Index(descriptors, PAIRS)
        self.assertRaises(BufferError, descriptors.clear)
        del index
        gc.collect()
        descriptors.clear()
