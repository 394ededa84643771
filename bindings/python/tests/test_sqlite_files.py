"""The table `rescind_files`. The twin test has its savepoints, failed statements and kills."""

import os
import sqlite3
import unittest

from databases import DatabaseTest, fill, killed_after, one, total

import rescind

INSERT = "INSERT INTO rescind_files (path, data) VALUES (?, ?)"


class Files(DatabaseTest):
    def setUp(self):
        super().setUp()
        self.media = self.root / "media"
        self.db = self.connect(files="./media/")
        fill(self.db, 3)

    def paths(self, where="1", *values):
        rows = self.db.execute(f"SELECT path FROM rescind_files WHERE {where}", values)
        return sorted(path for (path,) in rows)

    def test_files_appear_at_the_commit_with_their_directories(self):
        self.db.execute("BEGIN")
        self.db.executemany(INSERT, [("photos/2026/1.jpg", b"\0one"), ("é", "é"), ("empty", b"")])
        self.assertEqual(one(self.db, "SELECT sum(size) FROM rescind_files"), 6)
        other = self.connect(files=self.media)
        self.assertEqual(one(other, "SELECT count(*) FROM rescind_files"), 0)
        self.db.commit()
        self.assertEqual((self.media / "photos/2026/1.jpg").read_bytes(), b"\0one")
        self.assertEqual(one(other, "SELECT data FROM rescind_files WHERE path = 'empty'"), b"")
        self.db.execute("UPDATE rescind_files SET path = 'é/moved' WHERE path = 'é'")
        self.assertEqual((self.media / "é/moved").read_text(), "é")

    def test_a_range_finds_what_a_scan_would(self):
        paths = ["a/b/c", "a/b0", "a/d", "a0", "ab", "b/a"]
        self.db.executemany(INSERT, [(path, b"") for path in paths])
        bounds = [*paths, "", "a", "a/", "a/b/", "a//", "../", "..0", "z"]
        for lower, upper in ((lower, upper) for lower in bounds for upper in bounds):
            expected = [path for path in paths if lower <= path <= upper]
            self.assertEqual(self.paths("path BETWEEN ? AND ?", lower, upper), expected)
        self.assertEqual(self.paths("path = 'AB' COLLATE NOCASE"), ["ab"])

    def test_it_reaches_nothing_outside_its_directory(self):
        self.db.execute(INSERT, ("dir/file", b""))
        (self.media / "up").symlink_to("..")
        (self.media / "db").symlink_to("../app.db")
        (self.media / "out").symlink_to(self.root.parent)
        os.mkfifo(self.media / "pipe")
        for path in (
            *("../app.db", "/etc/passwd", "up/app.db", "up/new", "db", "out/new", "pipe", "dir"),
            *("", ".", "a//b", "a/", "a\0b", ".rescind/log", "dir/file/x", "x" * 256, "x/" * 3000),
        ):
            with self.subTest(path[:20]):
                with self.assertRaisesRegex(sqlite3.Error, "rescind_files: "):
                    self.db.execute(INSERT.replace("INSERT", "REPLACE"), (path, b"x"))
                self.assertEqual(self.paths("path = ?", path), [])
        self.assertEqual((self.paths(), total(self.db)), (["dir/file"], 0))
        self.assertRaises(sqlite3.IntegrityError, self.db.execute, INSERT, ("new", None))
        linked = self.connect(files="media/up")
        self.assertEqual(one(linked, "SELECT count(*) FROM rescind_files"), 0)
        self.assertRaisesRegex(sqlite3.Error, "links", linked.execute, INSERT, ("new", b""))

    def test_it_is_off_unless_asked_for_and_closed_to_the_schema(self):
        with self.assertRaisesRegex(sqlite3.Error, "files=media"):
            self.connect().execute("SELECT * FROM rescind_files")
        self.db.executescript("""
            CREATE VIEW v AS SELECT * FROM rescind_files;
            CREATE TRIGGER g AFTER DELETE ON t
            BEGIN INSERT INTO rescind_files VALUES ('x', ''); END;
        """)
        for sql in ("SELECT * FROM v", "DELETE FROM t"):
            self.assertRaisesRegex(sqlite3.Error, "unsafe use", self.db.execute, sql)

    def test_a_file_that_cannot_be_changed_takes_the_rows_back_with_it(self):
        self.db.executescript("BEGIN; UPDATE t SET n = 1")
        self.db.executemany(INSERT, [("a", b""), ("b/c", b"")])
        self.media.mkdir()
        (self.media / "b").symlink_to("..")
        self.assertRaisesRegex(sqlite3.Error, "media/b", self.db.commit)
        self.assertEqual((total(self.db), os.listdir(self.media)), (0, ["b"]))

    def test_opening_settles_the_directory_for_other_programs(self):
        self.db.execute(INSERT, ("a", b"old"))
        self.db.close()

        def replace():
            (txn := rescind.open(self.root).begin()).replace("media/a", b"new")
            return txn

        killed_after(replace)
        self.connect(files="media")
        self.assertEqual((self.media / "a").read_bytes(), b"old")

    def test_two_databases_with_one_directory_lose_no_update(self):
        other = self.connect("other.db", files="media")
        self.db.execute(INSERT, ("count", b"1"))
        put = "UPDATE rescind_files SET data = ? WHERE path = ?"
        for first, then, row in (
            ("SELECT data FROM rescind_files", put, ("mine", "count")),
            ("UPDATE rescind_files SET data = data + 1", None, ()),
            ("DELETE FROM rescind_files WHERE path = 'count'", None, ()),
            ("INSERT INTO rescind_files VALUES ('new', 'mine')", None, ()),
        ):
            with self.subTest(first):
                self.db.executescript("BEGIN; UPDATE t SET n = 1")
                self.db.execute(first).fetchall()
                path = "new" if "new" in first else "count"
                other.execute(INSERT.replace("INSERT", "REPLACE"), (path, b"2"))
                if then:
                    self.db.execute(then, row)
                self.assertRaisesRegex(sqlite3.Error, f"has changed media/{path}", self.db.commit)
                self.assertEqual(((self.media / path).read_bytes(), total(self.db)), (b"2", 0))
        self.db.execute("BEGIN")
        self.db.execute(put, ("3", "count"))
        other.execute(put, ("4", "new"))
        self.db.commit()
        self.assertEqual(one(other, "SELECT sum(data) FROM rescind_files"), 7)

    @unittest.skipUnless(os.geteuid() == 0, "it changes user")
    def test_a_folder_that_may_not_be_changed_is_named_by_the_statement(self):
        self.media.mkdir(0o755)
        (self.media / "old").touch()
        for path in (self.root, self.path):
            os.chown(path, 1000, 1000)

        def visit():
            os.setuid(1000)
            db = sqlite3.connect(f"file:{self.path}?vfs=rescind&files=media", uri=True)
            for sql in (
                "INSERT INTO rescind_files VALUES ('a/b', '')",
                "DELETE FROM rescind_files",
            ):
                self.assertRaisesRegex(sqlite3.Error, "media: Permission denied", db.execute, sql)

        killed_after(visit)
