/* Only a process that is connected to a database can read its catalogs. So the worker hands each
 * database's suspects to a short-lived remover. */
#ifndef RESCIND_ORPHANS_REMOVER_H
#define RESCIND_ORPHANS_REMOVER_H

#include "files.h"

#include "postmaster/bgworker.h"

#define MOST_SUSPECTS 4096

typedef enum { UNJUDGED, REMOVED, GONE, KEPT_NAMED, KEPT_IN_DOUBT } Verdict;

typedef struct {
    Storage storage;
    /* Whether its record is that of a transaction that is known not to have committed. */
    bool is_aborted;
    Verdict verdict;
} Suspect;

void request_remover_memory(void);
void start_remover_memory(void);
BackgroundWorker describe_worker(const char *name, const char *function);
/* The suspects are of one database, or shared. They stay UNJUDGED if the remover fails. */
void judge_and_remove(Suspect *suspects, int count);

#endif
