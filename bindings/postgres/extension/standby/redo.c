/* Replay, in the start-up process. It only fills the spool, so tables never wait for a file's sync.
 * The server has no hook for its own records, so this wraps three entries of its table of
 * resource managers.
 * 1. A commit is queued before its rows can be seen, so a reader knows what to wait for.
 * 2. The spool is durable before a checkpoint record can become a restartpoint.
 * 3. No record is skipped while the root follows. Replay waits, or the root is marked. */
#include "standby/redo.h"

#include "access/twophase.h"
#include "access/xact.h"
#include "access/xlog.h"
#include "access/xlog_internal.h"
#include "access/xlogrecovery.h"
#include "catalog/pg_control.h"
#include "postmaster/startup.h"
#include "replication/message.h"
#include "utils/hsearch.h"
#include "utils/memutils.h"
#include "utils/wait_event.h"

#include "base/binding.h"
#include "base/messages.h"
#include "base/root.h"
#include "base/settings.h"
#include "wal/misfits.h"
#include "wal/records.h"
#include "wal/spares.h"
#include "wal/spool.h"
#include "wal/standing.h"
#include "standby/admission.h"

#if PG_VERSION_NUM < 180000
#define ProcessStartupProcInterrupts HandleStartupProcInterrupts
#endif

/* Replay lets the follower fall this far behind, which bounds the wait after a promotion. */
#define MOST_BACKLOG_BYTES (256 << 20)
#define RETRY_MILLISECONDS 200

/* A stream that has no decision yet. */
typedef struct {
    TransactionId xid;
    bool is_prepared;
    uint64 size_bytes;
} Undecided;

static HTAB *undecided;
static RmgrData wrapped[RM_MAX_BUILTIN_ID + 1];

static bool goes_on_following(void) {
    if (tables_only_setting && is_following()) mark_misfit(MISFIT_TABLES_ONLY);
    return is_following();
}

static void sleep_in_replay(long milliseconds) {
    pgstat_report_wait_start(PG_WAIT_EXTENSION);
    pg_usleep(milliseconds * 1000);
    pgstat_report_wait_end();
    ProcessStartupProcInterrupts();
}

static void wait_in_trouble(const char *text) {
    set_trouble(&standing->redo_trouble, text);
    sleep_in_replay(RETRY_MILLISECONDS);
}

/* Whether to try again. */
static bool waits_after(bool has_succeeded) {
    static bool has_waited;

    if (!has_succeeded) {
        char text[sizeof(Trouble)];

        snprintf(text, sizeof text, "cannot write to \"%s/.rescind\": %m", real_root);
        wait_in_trouble(text);
        has_waited = true;
        if (goes_on_following()) return true;
    }
    if (has_waited) set_trouble(&standing->redo_trouble, "");
    return has_waited = false;
}

#define PERSIST(step) \
    while (is_following() && waits_after(step)) continue

static bool find_undecided(void) {
    Entry *entries;
    size_t count;
    StreamHeader header;

    if (!list_spool(&entries, &count)) return false;
    for (const Entry *each = entries; each < entries + count && each->kind == ENTRY_STREAM; each++) {
        bool is_decided;

        if (!read_stream_header(*each, &header, &is_decided)) {
            if (errno == ENOENT) continue;
            return false;
        }
        if (is_decided) continue;
        *(Undecided *)hash_search(undecided, &each->xid, HASH_ENTER, NULL) = (Undecided){
            each->xid, header.prepared.lsn != 0 && header.prepared.lsn <= standing->redo, header.size_bytes};
    }
    return true;
}

static HTAB *undecided_streams(void) {
    HASHCTL layout = {.keysize = sizeof(TransactionId), .entrysize = sizeof(Undecided)};

    if (undecided) return undecided;
    undecided = hash_create("rescind_files streams", 64, &layout, HASH_ELEM | HASH_BLOBS);
    PERSIST(find_undecided());
    return undecided;
}

static Undecided *enter_stream(TransactionId xid) {
    bool is_known;
    Undecided *stream = hash_search(undecided_streams(), &xid, HASH_ENTER, &is_known);

    if (!is_known) *stream = (Undecided){.xid = xid};
    return stream;
}

static void spool_piece(const Record *record) {
    TransactionId xid = (TransactionId)record->header.subject;
    Undecided *stream = enter_stream(xid);
    StreamHeader header = {record->header.offset + record->size_bytes, record->header.subject, {0}};

    if (record->header.offset == 0) start_from_spare(xid);
    PERSIST(write_stream(xid, record->bytes, record->size_bytes, sizeof header + record->header.offset));
    if (!(record->header.flags & PIECE_IS_LAST)) return;
    PERSIST(write_stream(xid, &header, offsetof(StreamHeader, prepared), 0));
    stream->size_bytes = header.size_bytes;
}

static void mark_prepared(Undecided *stream, WalPoint point) {
    PERSIST(write_stream(stream->xid, &point, sizeof point, offsetof(StreamHeader, prepared)));
    stream->is_prepared = true;
}

/* The primary has stopped or been replaced, so only its prepared transactions can still commit. */
static void drop_unprepared(bool (*drop)(Entry stream)) {
    HASH_SEQ_STATUS scan;

    hash_seq_init(&scan, undecided_streams());
    for (Undecided *stream; (stream = hash_seq_search(&scan));) {
        if (stream->is_prepared) continue;
        drop(STREAM_OF(stream->xid));
        hash_search(undecided, &stream->xid, HASH_REMOVE, NULL);
    }
}

static bool is_follower_far_behind(void) {
    LWLockAcquire(standing->lock, LW_SHARED);
    bool is_far = standing->backlog_bytes > MOST_BACKLOG_BYTES && standing->follower &&
                  !*standing->follower_trouble.text;
    LWLockRelease(standing->lock);
    return is_far;
}

static void advance_queue(XLogRecPtr lsn, int64 weight_bytes) {
    LWLockAcquire(standing->lock, LW_EXCLUSIVE);
    standing->queued = lsn;
    standing->backlog_bytes += weight_bytes;
    LWLockRelease(standing->lock);
    wake_follower();
}

static void queue(Entry decision, uint64 stream_bytes) {
    while (is_follower_far_behind() && goes_on_following()) sleep_in_replay(1);
    PERSIST(queue_decision(decision));
    advance_queue(decision.point.lsn, weight_in_backlog(stream_bytes));
}

static TransactionId xid_of(XLogReaderState *reader, uint8 operation) {
    xl_xact_parsed_commit commit;
    xl_xact_parsed_abort abort;

    switch (operation) {
    case XLOG_XACT_COMMIT:
    case XLOG_XACT_ABORT: return XLogRecGetXid(reader);
    case XLOG_XACT_PREPARE: return ((xl_xact_prepare *)XLogRecGetData(reader))->xid;
    case XLOG_XACT_COMMIT_PREPARED:
        ParseCommitRecord(XLogRecGetInfo(reader), (xl_xact_commit *)XLogRecGetData(reader), &commit);
        return commit.twophase_xid;
    case XLOG_XACT_ABORT_PREPARED:
        ParseAbortRecord(XLogRecGetInfo(reader), (xl_xact_abort *)XLogRecGetData(reader), &abort);
        return abort.twophase_xid;
    default: return InvalidTransactionId;
    }
}

static void follow_transaction(XLogReaderState *reader, WalPoint point) {
    uint8 operation = XLogRecGetInfo(reader) & XLOG_XACT_OPMASK;
    TransactionId xid = xid_of(reader, operation);
    Undecided *stream = hash_search(undecided_streams(), &xid, HASH_FIND, NULL);

    if (!stream) return;
    if (operation == XLOG_XACT_PREPARE) {
        mark_prepared(stream, point);
        advance_queue(point.lsn, 0);
        return;
    }
    if (operation == XLOG_XACT_ABORT) {
        remove_entry(STREAM_OF(xid));
    } else {
        EntryKind kind = operation == XLOG_XACT_ABORT_PREPARED ? ENTRY_ABORT : ENTRY_COMMIT;

        queue((Entry){point, xid, kind}, stream->size_bytes);
    }
    hash_search(undecided, &xid, HASH_REMOVE, NULL);
}

/* A sync that has failed may have lost its data, so it is never tried again. */
static void make_spool_durable(void) {
    if (!is_following() || sync_spool()) return;
    refuse_file(LOG, in_root(".rescind"));
    mark_misfit(MISFIT_UNUSABLE);
}

/* With no point, it is the end of recovery. */
static bool save_received(WalPoint point) {
    LWLockAcquire(standing->lock, LW_EXCLUSIVE);
    RootState root = standing->root;
    root.received = Max(root.received, point.lsn);
    if (point.lsn > root.reached.lsn) root.reached = point;
    root.has_seen_recovery_end |= point.lsn == 0;
    bool is_saved = save_root_state(root, true);
    LWLockRelease(standing->lock);
    return is_saved;
}

static void follow_checkpoint(XLogReaderState *reader, WalPoint point) {
    make_spool_durable();
    /* So that the server never starts again from before what the root has reached. */
    XLogFlush(reader->EndRecPtr);
    PERSIST(save_received(point));
}

/* Another server leads from this record on. The root has all that came before it, some of which its
 * store still holds as prepared: each that the server holds so too gets an empty stream. */
static bool step_down(XLogReaderState *reader, WalPoint point) {
    TransactionId *xids;
    int count;

    if (!make_spares() || !make_spool() || !trim_spool(0)) return false;
    PrescanPreparedTransactions(&xids, &count);
    for (int at = 0; at < count; at++) {
        StreamHeader header = {.prepared = {.lsn = 1}};

        if (!write_stream(xids[at], &header, sizeof header, 0)) return false;
        enter_stream(xids[at])->is_prepared = true;
    }
    if (!sync_spool()) return false;
    XLogFlush(reader->EndRecPtr);

    LWLockAcquire(standing->lock, LW_EXCLUSIVE);
    RootState root = standing->root;
    root.follows = true;
    root.applied = reader->ReadRecPtr;
    root.received = point.lsn;
    root.reached = point;
    standing->is_verified = save_root_state(root, true);
    LWLockRelease(standing->lock);
    return standing->is_verified;
}

/* For a root that this data directory led. Its own WAL holds nothing new for it. */
static void watch_for_another_leader(XLogReaderState *reader, WalPoint point, const Record *record) {
    RootState root = standing->root;
    bool is_new_term = record && record->header.kind == RECORD_NOTICE &&
                       record->header.subject != root.term && point.lsn > root.reached.lsn;
    TimestampTz received;
    bool is_streamed;

    if (point.timeline <= root.reached.timeline && !is_new_term) {
        GetXLogReceiptTime(&received, &is_streamed);
        /* Its run goes on elsewhere, so this is a clone of a running primary. */
        if (record && is_streamed && point.lsn > root.reached.lsn) mark_misfit(MISFIT_UNPAUSED);
    } else if (reader->ReadRecPtr < root.reached.lsn) {
        mark_misfit(MISFIT_OTHER_HISTORY);
    } else if (root.breaks > 0) {
        mark_misfit(MISFIT_OTHER_EPOCH);
    } else if (!step_down(reader, point)) {
        refuse_file(LOG, in_root(".rescind"));
        mark_misfit(MISFIT_UNUSABLE);
    }
}

/* Keeps the note true for the base backups that are taken of this standby. */
static void update_note(XLogReaderState *reader, WalPoint point, const RecordHeader *header) {
    Note note = standing->note;

    if (point.lsn <= note.notice.lsn) return;
    if (header->kind == RECORD_NOTICE) {
        note = (Note){note.stamp, header->epoch, .notice = point, .flags = header->flags};
    } else if (is_resting(&note) || note.epoch == 0) {
        note.epoch = header->epoch;
        note.rest_end = reader->ReadRecPtr;
    } else {
        return;
    }
    LWLockAcquire(standing->lock, LW_EXCLUSIVE);
    if (!save_note(note, true)) refuse_file(FATAL, NOTE_FILE);
    LWLockRelease(standing->lock);
}

static void follow_from_empty(XLogReaderState *reader, WalPoint point, uint64 epoch) {
    XLogFlush(reader->EndRecPtr);
    LWLockAcquire(standing->lock, LW_EXCLUSIVE);
    standing->is_verified = follow_from_rest(epoch, point);
    standing->misfit = standing->is_verified ? FITS : MISFIT_UNUSABLE;
    LWLockRelease(standing->lock);
    if (standing->is_verified)
        REPORT(LOG, errmsg("rescind: the primary's root is empty, so this one now follows it"));
    else
        refuse_file(WARNING, real_root);
}

static void follow_record(XLogReaderState *reader, WalPoint point, const Record *record) {
    const RecordHeader *header = &record->header;

    if (standing->misfit != FITS || standing->root.follows) update_note(reader, point, header);
    if (standing->misfit == MISFIT_UNSEEDED && header->kind == RECORD_NOTICE &&
        (header->flags & NOTICE_IS_EMPTY) && is_root_blank() && !is_bound_to_another())
        follow_from_empty(reader, point, header->epoch);
    if (!is_following()) return;
    if (standing->is_verified && header->epoch != standing->root.epoch)
        mark_misfit(MISFIT_OTHER_EPOCH);
    else if (header->kind == RECORD_PIECE)
        spool_piece(record);
}

/* SQL can log a message with any prefix, but never one that belongs to no database. */
static bool read_record(XLogReaderState *reader, Record *record) {
    const xl_logical_message *message = (xl_logical_message *)XLogRecGetData(reader);

    if (XLogRecGetRmid(reader) != RM_LOGICALMSG_ID || OidIsValid(message->dbId) ||
        strcmp(message->message, RECORD_PREFIX) != 0)
        return false;
    Parse parse = parse_record(message->message + message->prefix_size, message->message_size, record);
    if (parse == PARSED) return true;
    while (goes_on_following())
        wait_in_trouble(parse == PARSE_TOO_NEW ? "the primary runs a later release of rescind_files"
                                               : "a WAL record is damaged");
    set_trouble(&standing->redo_trouble, "");
    return false;
}

/* A root that is ahead is of this history only if replay meets the very record that it reached. */
static bool is_reached(WalPoint point) {
    WalPoint reached = standing->root.reached;

    if (point.lsn > reached.lsn) mark_misfit(MISFIT_OTHER_HISTORY);
    return point.lsn == reached.lsn && point.timeline == reached.timeline;
}

static void follow(XLogReaderState *reader) {
    uint8 info = XLogRecGetInfo(reader) & ~XLR_INFO_MASK;
    bool is_xlog = XLogRecGetRmid(reader) == RM_XLOG_ID;
    bool is_checkpoint = is_xlog && (info == XLOG_CHECKPOINT_SHUTDOWN || info == XLOG_CHECKPOINT_ONLINE);
    bool ends_run = is_xlog && (info == XLOG_CHECKPOINT_SHUTDOWN || info == XLOG_END_OF_RECOVERY);
    TimeLineID timeline;
    Record record;

    if (is_xlog && !is_checkpoint && !ends_run) return;
    GetCurrentReplayRecPtr(&timeline);
    WalPoint point = {is_checkpoint ? reader->ReadRecPtr : reader->EndRecPtr, timeline};
    bool is_ours = read_record(reader, &record);

    if (standing->misfit == FITS && !standing->root.follows)
        watch_for_another_leader(reader, point, is_ours ? &record : NULL);
    bool verifies = goes_on_following() && !standing->is_verified && is_reached(point);
    if (is_ours) follow_record(reader, point, &record);
    if (!is_following()) return;
    if (XLogRecGetRmid(reader) == RM_XACT_ID) follow_transaction(reader, point);
    if (ends_run) drop_unprepared(remove_entry);
    if (is_checkpoint) follow_checkpoint(reader, point);
    if (!verifies) return;
    LWLockAcquire(standing->lock, LW_EXCLUSIVE);
    standing->is_verified = true;
    LWLockRelease(standing->lock);
}

static void redo(XLogReaderState *reader) {
    static MemoryContext scratch;

    if (!scratch) scratch = AllocSetContextCreate(TopMemoryContext, "rescind_files redo", ALLOCSET_DEFAULT_SIZES);
    MemoryContext outer = MemoryContextSwitchTo(scratch);
    follow(reader);
    MemoryContextSwitchTo(outer);
    MemoryContextReset(scratch);
    wrapped[XLogRecGetRmid(reader)].rm_redo(reader);
}

/* Nothing here waits for a remedy, which would hold up a promotion. */
void end_redo(void) {
    if (is_following() && !standing->is_verified) mark_misfit(MISFIT_AHEAD);
    make_spool_durable();
    if (is_following() && !save_received((WalPoint){0})) refuse_file(LOG, STATE_FILE);
    LWLockAcquire(standing->lock, LW_EXCLUSIVE);
    standing->is_redo_over = true;
    LWLockRelease(standing->lock);
    wake_follower();
}

/* The server calls this only if it replayed something. Otherwise the follower ends the redo. */
static void clean_up(void) {
    if (wrapped[RM_LOGICALMSG_ID].rm_cleanup) wrapped[RM_LOGICALMSG_ID].rm_cleanup();
    if (is_following()) drop_unprepared(leave_to_follower);
    end_redo();
}

void install_redo_hooks(void) {
    static const RmgrId ids[] = {RM_XLOG_ID, RM_XACT_ID, RM_LOGICALMSG_ID};

    for (size_t at = 0; at < lengthof(ids); at++) {
        wrapped[ids[at]] = RmgrTable[ids[at]];
        RmgrTable[ids[at]].rm_redo = redo;
    }
    RmgrTable[RM_LOGICALMSG_ID].rm_cleanup = clean_up;
}
