/* This process's handle on the store. */
#include "base/store.h"

#include "base/messages.h"
#include "base/settings.h"
#include "base/waits.h"

rescind_store *store;
rescind_transaction *open_transaction;

rescind_status open_handle(rescind_store **opened) {
    rescind_store_options options = {sizeof options, durability_setting, RESCIND_OPEN_NO_WORKER};

    return rescind_store_open(root_setting, &options, opened);
}

bool has_renewed_store(rescind_status status) {
    rescind_store *renewed;

    if (status != RESCIND_ERR_REOPEN_NEEDED || open_transaction || is_inside_store) return false;
    if (open_handle(&renewed) != RESCIND_OK) return false;
    rescind_store_close(store);
    store = renewed;
    return true;
}

bool try_list_unfinished(const rescind_unfinished **transactions, size_t *count, int level) {
    static rescind_unfinished listed[RESCIND_STORE_MAX_TRANSACTIONS];

    *transactions = listed;
    return succeeded(rescind_store_unfinished(store, listed, lengthof(listed), count), level);
}

size_t list_unfinished(const rescind_unfinished **transactions, int level) {
    size_t count;

    return try_list_unfinished(transactions, &count, level) ? count : 0;
}
