/* Once recovery has ended, removes what it left. After that it only keeps the log short. */
#ifndef RESCIND_ORPHANS_WORKER_H
#define RESCIND_ORPHANS_WORKER_H

void register_worker(void);

#endif
