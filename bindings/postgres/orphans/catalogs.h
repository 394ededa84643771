/* The second witness, and the removal itself. A new file exists before its catalog row does, so the
 * order matters: look at the files, wait out whoever was running, and only then read the catalogs. */
#ifndef RESCIND_ORPHANS_CATALOGS_H
#define RESCIND_ORPHANS_CATALOGS_H

#include "files.h"

typedef struct {
    Oid *numbers;
    size_t count;
} Named;

void wait_out_transactions(bool of_all_databases);
/* What the current database's pg_class names, or may once running transactions have ended. */
Named read_catalog(void);
/* It asks the relation maps too. */
bool is_named(Named named, RelFileLocator file);

/* Until the transaction ends, no other removes orphans. */
void become_sole_remover(void);
/* The files go when the transaction commits: here and on standbys, with their buffers. */
void remove_at_commit(RelFileLocator file);

#endif
