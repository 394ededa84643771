#pragma once

#include "base/server.h"

#include "storage/condition_variable.h"
#include "storage/latch.h"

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
#define WAITING_REMEDY                                                                        \
    "Remove the cause, and replay goes on. To go on without files, set rescind_files.tables_only " \
    "and reload."
void set_trouble(Trouble *trouble, const char *text);
