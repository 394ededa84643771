#pragma once

#include "base/server.h"

void install_transaction_callbacks(void);
void apply_in_transaction(const rescind_file_operation *operation);
bool has_changed_files(void);
