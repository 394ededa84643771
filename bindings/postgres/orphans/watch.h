/* Sees each relation file that this backend makes, and writes its undo record. */
#ifndef RESCIND_ORPHANS_WATCH_H
#define RESCIND_ORPHANS_WATCH_H

void install_watch(void);

#endif
