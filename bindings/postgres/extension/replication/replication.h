/* What the files of this folder ask of one another. docs/postgres-replication.md has the design.
 *
 *   primary:  publish.c logs each transaction's changes; leader.c logs epochs and rests
 *   standby:  admission.c judges the root; redo.c fills the spool; follower.c empties it into
 *             the root, through batch.c */
#ifndef RESCIND_FILES_REPLICATION_H
#define RESCIND_FILES_REPLICATION_H

#include "../extension.h"

#include "storage/condition_variable.h"
#include "storage/latch.h"

#include "records.h"

/* standing.c: how the root stands towards the WAL. */
#define STATE_FILE ".rescind/postgres.state"
#define NOTE_FILE "rescind_files.note"

/* A WAL record, by where it ends. A checkpoint goes by where it starts, as replay does. */
typedef struct {
    XLogRecPtr lsn;
    uint64 timeline;
} WalPoint;

/* The numbers are stored. */
typedef enum {
    FITS,
    MISFIT_UNUSABLE,
    MISFIT_OTHER_SERVER,
    MISFIT_OTHER_CLUSTER,
    MISFIT_UNSEEDED,
    MISFIT_UNPAUSED,
    MISFIT_UNSTOPPED,
    MISFIT_AHEAD,
    MISFIT_OTHER_HISTORY,
    MISFIT_BEHIND,
    MISFIT_OTHER_EPOCH,
    MISFIT_TABLES_ONLY,
} Misfit;

typedef struct {
    uint32 checksum, version;
} Stamp;

/* In the root. */
typedef struct {
    Stamp stamp;
    uint64 system, epoch;
    /* Of the run that leads it. */
    uint64 term;
    /* Of this very file. With another, the root is a copy. */
    uint64 identity;
    /* The newest record that has left a trace here. */
    WalPoint reached;
    /* In a root that follows: the files have every commit up to `applied`, and with the spool, all
     * up to `received`. */
    XLogRecPtr applied, received;
    /* Calls under way that change files without WAL. */
    uint32 breaks;
    uint8 misfit;
    bool follows;
    /* A copy made now is whole: changes are paused, or the standby has stopped. */
    bool is_paused;
    bool has_seen_recovery_end;
} RootState;

/* In the data directory, so that base backups carry it. */
typedef struct {
    Stamp stamp;
    /* 0 if no root is known to have been replicated. */
    uint64 epoch;
    uint64 term, earlier_term;
    /* The root's `reached`, while it leads. */
    XLogRecPtr decided;
    /* The last notice. If it began a rest, that lasted until `rest_end`, or with 0 still does. */
    WalPoint notice;
    XLogRecPtr rest_end;
    uint64 flags;
} Note;

typedef struct {
    char text[MAXPGPATH];
} Trouble;

typedef struct {
    /* Guards all below, and the two files. */
    LWLock *lock;
    RootState root;
    Note note;
    Misfit misfit;
    /* Where replay starts, and where the WAL ends if there is none. */
    XLogRecPtr redo, wal_end;
    /* Replay has passed `root.reached`, so the root is of this history. */
    bool is_verified;
    /* The spool is complete up to `queued`, and the files up to `done`. */
    XLogRecPtr queued, done;
    int64 backlog_bytes;
    /* Spares are numbered in the order in which they are offered and taken. */
    uint64 spares_offered, spares_taken;
    /* In this order, after recovery. */
    bool is_redo_over, is_queue_finished, has_judged_wal_end, is_leading;
    Trouble redo_trouble, follower_trouble;
    Latch *follower;
    ConditionVariable progress;
} Standing;

extern Standing *standing;
void install_standing(void (*before_each_recovery)(void));
/* These give false and errno. A file that is damaged or too new gives EBADMSG. */
bool load_root_state(RootState *root);
bool load_note(Note *note);
/* These take effect in `standing` only if they succeed. The caller holds the lock. */
bool save_root_state(RootState root, bool must_sync);
bool save_note(Note note, bool must_sync);
uint64 state_file_identity(void);
bool is_root_empty(void);
bool is_root_blank(void);
bool is_first_root(void);
bool is_resting(const Note *note);
bool is_following(void);
void wake_follower(void);
void set_trouble(Trouble *trouble, const char *text);

/* misfits.c */
#define WAITING_REMEDY                                                                        \
    "Remove the cause, and replay goes on. To go on without files, set rescind_files.tables_only " \
    "and reload."
const char *cause_of(Misfit misfit);
const char *remedy_for(Misfit misfit, bool is_standby);
bool refuse_misfit(int level, Misfit misfit, bool is_standby);
/* For a root that was admitted, and is now found not to fit. It stays so through restarts. */
void mark_misfit(Misfit misfit);

/* admission.c */
bool follow_from_rest(uint64 epoch, WalPoint notice);

/* spool.c: the streams that replay has received and the root has not. */
typedef struct {
    /* Set by the last piece. */
    uint64 size_bytes, xid;
    /* The PREPARE record, or zeros. */
    WalPoint prepared;
} StreamHeader;

typedef enum { ENTRY_STREAM = 0, ENTRY_COMMIT = 'c', ENTRY_ABORT = 'a' } EntryKind;

typedef struct {
    WalPoint point;
    TransactionId xid;
    EntryKind kind;
} Entry;

char *entry_path(Entry entry);
#define STREAM_OF(which) ((Entry){.xid = (which)})
/* Streams first, and then decisions in WAL order. The rest give false and errno. */
bool list_spool(Entry **entries, size_t *count);
bool write_stream(TransactionId xid, const void *bytes, size_t size_bytes, off_t offset);
bool read_stream_header(Entry entry, StreamHeader *header, bool *is_decided);
bool queue_decision(Entry decision);
bool remove_entry(Entry entry);
/* Removes the decisions after a position. From 0 it removes the streams too. */
bool trim_spool(XLogRecPtr after);
bool make_spool(void);
bool sync_spool(void);
bool sync_spool_names(void);
bool sync_whole_root(void);
int64 weight_in_backlog(uint64 stream_bytes);

/* spares.c. The first three give false and errno. */
bool make_spares(void);
bool clear_spares(void);
/* At the end of recovery, which must not wait for a large file's blocks to be freed. */
bool leave_to_follower(Entry stream);
bool keep_as_spare(Entry decision);
void offer_spares(void);
void start_from_spare(TransactionId xid);
/* False if there was none. */
bool drop_spare(void);

/* redo.c */
void install_redo_hooks(void);
void end_redo(void);

/* batch.c: streams become one store transaction. All but the last raise their failures. */
void add_to_batch(Entry entry, uint64 stream_bytes);
void prepare_batch(const char *gid);
void drop_batch(void);

/* follower.c */
void register_follower(void);
void finish_interrupted_batch(XLogRecPtr applied);

/* gates.c: after recovery, until the follower has applied all that it will. */
bool await_queue(int level);

/* leader.c. The caller of the first holds the lock. */
bool give_notice(uint32 flags, int level);
bool has_unfinished(int level);
void require_replication(const char *function);

/* publish.c */
XLogRecPtr log_record(RecordHeader header, const char *bytes, size_t size_bytes);

/* canonical.c */
int root_descriptor(void);
char *canonical_path(const char *path, bool follows);

#endif
