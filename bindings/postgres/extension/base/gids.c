/* The names of prepared store transactions, and which of them are in doubt.
 * 1. The GID is "postgres:TIMELINE:XID:SYSTEM:RUN:POSITION": the last three say which cluster, in
 *    which of its runs, flushed the xid to WAL, and where. Release 0.1 wrote only the first three.
 * 2. Doubt is noted in the store's directory, and lasts until someone resolves it. */
#include "base/gids.h"

#include <unistd.h>

#include "access/xlog.h"

#include "base/messages.h"
#include "base/root.h"
#include "base/store.h"

void write_gid(rescind_unfinished *transaction, FullTransactionId xid, TimeLineID timeline, uint64 run,
               XLogRecPtr position) {
    transaction->gid_bytes =
        snprintf(transaction->gid, sizeof transaction->gid, "postgres:%u:%llu:%llu:%llx:%llx", timeline,
                 (unsigned long long)U64FromFullTransactionId(xid), (unsigned long long)GetSystemIdentifier(),
                 (unsigned long long)run, (unsigned long long)position);
}

bool parse_gid(const rescind_unfinished *transaction, Origin *origin) {
    int end = -1;

    if (transaction->phase != RESCIND_PHASE_PREPARED) return false;
    origin->names_cluster =
        sscanf(transaction->gid, "postgres:%u:%llu%n:%llu:%llx:%llx%n", &origin->timeline,
               &origin->xid, &end, &origin->system, &origin->run, &origin->position, &end) == 5;
    return end == (int)transaction->gid_bytes;
}

TransactionId named_xid(const rescind_unfinished *transaction) {
    Origin origin;

    return parse_gid(transaction, &origin) ? (TransactionId)origin.xid : InvalidTransactionId;
}

/* The note is a symbolic link, so that it appears whole or not at all. */
static char *doubt_note(const rescind_unfinished *transaction) {
    return psprintf("%s/.rescind/postgres-doubt-%s", real_root, transaction->gid);
}

bool note_doubt(const rescind_unfinished *transaction, int level) {
    char *note = doubt_note(transaction);

    if (symlink("in doubt", note) != 0 && errno != EEXIST) return refuse_file(level, note);
    return sync_directory(psprintf("%s/.rescind", real_root), level);
}

bool is_doubted(const rescind_unfinished *transaction) {
    char *note = doubt_note(transaction), first;
    bool is_noted = readlink(note, &first, 1) >= 0 || errno != ENOENT;

    pfree(note);
    return is_noted;
}

void forget_doubt(const rescind_unfinished *transaction) {
    char *note = doubt_note(transaction);

    if (unlink(note) != 0 && errno != ENOENT) refuse_file(WARNING, note);
}

/* For a root that is about to be bound afresh: only the old binding said whose these were. */
bool doubt_those_of_no_cluster(int level) {
    const rescind_unfinished *transactions;
    size_t count;
    Origin origin;

    if (!try_list_unfinished(&transactions, &count, level)) return false;
    for (const rescind_unfinished *each = transactions; each < transactions + count; each++)
        if (parse_gid(each, &origin) && !origin.names_cluster && !note_doubt(each, level))
            return false;
    return true;
}
