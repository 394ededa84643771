#pragma once

#include "base/server.h"

/* A primary asks these before and after it attaches the store, or with the setting off the third. */
bool may_lead(int level);
bool lead(int level);
bool stop_leading(int level);
bool is_root_refused(void);
bool is_leading(void);
/* Takes a root that was refused, in a new epoch. */
void lead_afresh(void);
void note_decision(void);
void count_break(int step, bool is_new_epoch);
/* Its caller holds the lock. */
bool give_notice(uint32 flags, int level);
bool has_unfinished(int level);
