/* This process's handle on the store. */
#include "base/store.h"

#include "base/messages.h"

rescind_store *store;

bool try_list_unfinished(const rescind_unfinished **transactions, size_t *count, int level) {
    static rescind_unfinished listed[RESCIND_STORE_MAX_TRANSACTIONS];

    *transactions = listed;
    return succeeded(rescind_store_unfinished(store, listed, lengthof(listed), count), level);
}

size_t list_unfinished(const rescind_unfinished **transactions, int level) {
    size_t count;

    return try_list_unfinished(transactions, &count, level) ? count : 0;
}
