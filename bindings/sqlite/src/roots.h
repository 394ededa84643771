/* What a process's connections share: a store for each directory, and a paged file for each
 * database. Both open only when they are needed, so a reader of a whole file needs neither. */
#pragma once

#include "cause.h"

enum { ANY_DURABILITY = -1 };
/* The guard covers the header's read version, which stops a new connection, and its change counter,
 * which stops one that has page 1 cached. The format keeps zeros at the spare place. */
enum { GUARD_OFFSET = 19, SPARE_OFFSET = 72, GUARD_BYTES = 20 };

typedef struct root root;
typedef struct shared_file shared_file;

/* `path` is absolute, with no links. */
int share_file(const char *path, shared_file **file);
/* If this is the process's last use of the file, and `settles`, undoes what is pending on it. */
void unshare_file(shared_file *file, bool settles);

root *root_of(const shared_file *file);
const char *root_path(const root *root);
bool has_store(const root *root);

/* `durability` is one of RESCIND_DURABILITY_*, or ANY_DURABILITY. */
int open_store(root *root, int durability, bool may_create, rescind_store **store);
int open_pages(shared_file *file, int durability, bool may_create, rescind_pages **pages);

/* For a forked child, which opens stores of its own. */
void forget_roots(void);
