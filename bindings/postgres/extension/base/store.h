#pragma once

#include "base/server.h"

extern rescind_store *store;
/* The one that follows this backend's transaction, or the follower's batch. */
extern rescind_transaction *open_transaction;
rescind_status open_handle(rescind_store **opened);

/* After a failed sync in any process, a handle refuses writes and a new one takes them. So a call
 * on `store` that is refused is made again with a new handle, unless a transaction needs the old. */
bool has_renewed_store(rescind_status status);
#define RENEWING(call)                                 \
    ({                                                 \
        rescind_status status_ = (call);               \
        has_renewed_store(status_) ? (call) : status_; \
    })

/* The array is valid until the next call. */
bool try_list_unfinished(const rescind_unfinished **transactions, size_t *count, int level);
size_t list_unfinished(const rescind_unfinished **transactions, int level);
