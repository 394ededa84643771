#include "pages.h"

#include "access/xlog.h"
#include "access/xloginsert.h"
#include "catalog/pg_tablespace_d.h"
#include "storage/bufmgr.h"

#define HEADER_BYTES (BLCKSZ - BYTES_PER_PAGE)

static const RelFileLocator log_file = {GLOBALTABLESPACE_OID, InvalidOid, LOG_FILE_NUMBER};

static Buffer read_page(BlockNumber block) {
    return ReadBufferWithoutRelcache(log_file, MAIN_FORKNUM, block, RBM_ZERO_ON_ERROR, NULL, true);
}

static SMgrRelation open_file(void) {
    return smgropen(log_file, INVALID_PROC_NUMBER);
}

void load_pages(char *memory, size_t size_bytes) {
    BlockNumber blocks = smgrexists(open_file(), MAIN_FORKNUM) ? smgrnblocks(open_file(), MAIN_FORKNUM) : 0;

    for (size_t block = 0; block < Min(blocks, size_bytes / BYTES_PER_PAGE); block++) {
        Buffer buffer = read_page(block);

        LockBuffer(buffer, BUFFER_LOCK_SHARE);
        memcpy(memory + block * BYTES_PER_PAGE, BufferGetPage(buffer) + HEADER_BYTES, BYTES_PER_PAGE);
        UnlockReleaseBuffer(buffer);
    }
}

static void extend_to(BlockNumber block) {
    static _Alignas(4096) char zeros[BLCKSZ];
    static BlockNumber known_blocks;

    if (block < known_blocks) return;
    if (!smgrexists(open_file(), MAIN_FORKNUM)) smgrcreate(open_file(), MAIN_FORKNUM, false);
    while ((known_blocks = smgrnblocks(open_file(), MAIN_FORKNUM)) <= block)
        smgrextend(open_file(), MAIN_FORKNUM, known_blocks, zeros, false);
}

/* The record is built here because GenericXLogFinish would copy and compare the whole page. */
static void save_in_page(BlockNumber block, uint16 offset, const char *bytes, uint16 count) {
    extend_to(block);
    Buffer buffer = read_page(block);
    Page page = BufferGetPage(buffer);
    uint16 fragment[] = {HEADER_BYTES + offset, count};

    LockBuffer(buffer, BUFFER_LOCK_EXCLUSIVE);
    START_CRIT_SECTION();
    bool is_new = PageIsNew(page);
    if (is_new) {
        PageInit(page, BLCKSZ, 0);
        /* Replay clears a page's free space, so it has none. */
        ((PageHeader)page)->pd_lower = ((PageHeader)page)->pd_upper;
    }
    memcpy(page + fragment[0], bytes, count);
    MarkBufferDirty(buffer);
    XLogBeginInsert();
    XLogRegisterBuffer(0, buffer, REGBUF_STANDARD | (is_new ? REGBUF_FORCE_IMAGE : 0));
    XLogRegisterBufData(0, (char *)fragment, sizeof fragment);
    XLogRegisterBufData(0, page + fragment[0], count);
    XLogRecPtr end = XLogInsert(RM_GENERIC_ID, 0);
    PageSetLSN(page, end);
    END_CRIT_SECTION();
    UnlockReleaseBuffer(buffer);
    /* With wal_level=minimal, a long command may write no other WAL that would bring a flush. */
    XLogSetAsyncXactLSN(end);
}

void save_bytes(const char *memory, size_t from, size_t to) {
    while (from < to) {
        size_t offset = from % BYTES_PER_PAGE, count = Min(to - from, BYTES_PER_PAGE - offset);

        save_in_page(from / BYTES_PER_PAGE, offset, memory + from, count);
        from += count;
    }
}
