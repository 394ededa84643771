#include "registry.h"

#include <pthread.h>

sqlite3_vfs *real_vfs;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, database) databases;

void lock_registry(void) { pthread_mutex_lock(&mutex); }

void unlock_registry(void) { pthread_mutex_unlock(&mutex); }

void register_database(database *db) {
    lock_registry();
    LIST_INSERT_HEAD(&databases, db, link);
    unlock_registry();
}

void unregister_database(database *db) {
    lock_registry();
    LIST_REMOVE(db, link);
    unlock_registry();
}

database *database_named(const char *name) {
    database *found;
    lock_registry();
    LIST_FOREACH(found, &databases, link)
        if (found->journal_path == name || found->path == name) break;
    unlock_registry();
    return found;
}

bool any_database(bool (*visit)(database *each, void *context), void *context) {
    database *found;
    lock_registry();
    LIST_FOREACH(found, &databases, link)
        if (visit(found, context)) break;
    unlock_registry();
    return found;
}
