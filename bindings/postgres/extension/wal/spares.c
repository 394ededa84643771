/* Spares: the files of streams that were applied, kept for the next streams. Once a sync has given a
 * file its blocks, freeing them can cost as much as all else that the follower does for it.
 * 1. A spare is offered only after the spool has durably lost its old names.
 * 2. It was never a prepared stream, so what it still holds is read only after being overwritten.
 * 3. None outlives a restart, a second without work, or a full disk. */
#include "wal/spares.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/root.h"
#include "wal/spool.h"
#include "wal/standing.h"

#define SPARES ".rescind/postgres.spares"
#define MOST_SPARES 1024
#define MOST_BYTES (256 << 10)

/* In the follower: those that are not offered yet. */
static uint64 kept;

static char *spare_path(uint64 number) {
    return psprintf("%s/" SPARES "/" UINT64_FORMAT, real_root, number);
}

bool clear_spares(void) {
    return access(in_root(SPARES), F_OK) != 0 || rmtree(in_root(SPARES), false);
}

bool make_spares(void) {
    return (mkdir(in_root(SPARES), S_IRWXU) == 0 || errno == EEXIST) && clear_spares();
}

bool leave_to_follower(Entry stream) {
    const char *among_spares = psprintf("%s/" SPARES "/lost-%08X", real_root, stream.xid);

    return rename(entry_path(stream), among_spares) == 0 || remove_entry(stream);
}

bool keep_as_spare(Entry decision) {
    const char *path = entry_path(decision);
    struct stat status;

    LWLockAcquire(standing->lock, LW_SHARED);
    uint64 number = standing->spares_offered + kept, count = number - standing->spares_taken;
    LWLockRelease(standing->lock);
    bool is_kept = count < MOST_SPARES && stat(path, &status) == 0 && status.st_size <= MOST_BYTES &&
                   status.st_nlink == 1 && rename(path, spare_path(number)) == 0;
    kept += is_kept;
    return is_kept;
}

void offer_spares(void) {
    if (kept == 0 || !sync_spool_names()) return;
    LWLockAcquire(standing->lock, LW_EXCLUSIVE);
    standing->spares_offered += kept;
    LWLockRelease(standing->lock);
    kept = 0;
}

static char *take_spare(void) {
    LWLockAcquire(standing->lock, LW_EXCLUSIVE);
    uint64 number = standing->spares_taken;
    bool has_one = number < standing->spares_offered;
    standing->spares_taken += has_one;
    LWLockRelease(standing->lock);
    return has_one ? spare_path(number) : NULL;
}

void start_from_spare(TransactionId xid) {
    const char *spare = take_spare();

    if (spare && renameat2(AT_FDCWD, spare, AT_FDCWD, entry_path(STREAM_OF(xid)), RENAME_NOREPLACE) != 0)
        unlink(spare);
}

bool drop_spare(void) {
    const char *spare = take_spare();

    if (spare) unlink(spare);
    return spare != NULL;
}
