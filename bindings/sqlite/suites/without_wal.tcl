# Runs one of SQLite's test files as for a build with no WAL mode and no mapping of the database,
# so that it leaves out the tests that it knows to need them.
sqlite3 probe probe.db
if {[file_control_vfsname probe] ne "rescind"} { error "the default VFS is not rescind" }
probe close

# For the same reason, a test that opens the journal file needs to know that there is none.
rename atomic_batch_write {}
proc atomic_batch_write {path} { return 1 }
set sqlite_options(wal) 0
set sqlite_options(mmap) 0
set argv [lassign $argv argv0]
source $argv0
