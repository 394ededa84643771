#pragma once

#include "base/server.h"

extern char *root_setting;
extern int durability_setting;
extern int inline_undo_records_setting;
extern bool tables_only_setting;
bool is_replicating(void);
void define_settings(void);
