/* The settings. */
#include "base/settings.h"

#include <limits.h>

#include "utils/guc.h"

char *root_setting;
int durability_setting = RESCIND_DURABILITY_POWER;
int inline_undo_records_setting = 100;
bool tables_only_setting;
static bool replicate_setting;

static const struct config_enum_entry durabilities[] = {
    {"power", RESCIND_DURABILITY_POWER, false},
    {"process", RESCIND_DURABILITY_PROCESS, false},
    {NULL, 0, false},
};

static bool check_root(char **root, void **extra, GucSource source) {
    GUC_check_errdetail("The root must be an absolute path.");
    return **root == '\0' || is_absolute_path(*root);
}

bool is_replicating(void) {
    return replicate_setting && *root_setting != '\0';
}

void define_settings(void) {
    DefineCustomStringVariable("rescind_files.root", "The directory that holds the files.", NULL,
                               &root_setting, "", PGC_POSTMASTER, GUC_SUPERUSER_ONLY, check_root,
                               NULL, NULL);
    DefineCustomEnumVariable("rescind_files.durability", "What a commit's files survive.", NULL,
                             &durability_setting, durability_setting, durabilities, PGC_POSTMASTER,
                             0, NULL, NULL, NULL);
    DefineCustomIntVariable("rescind_files.inline_undo_records",
                            "The most records that a rollback undoes before it returns.",
                            "A larger transaction is left to the background worker.",
                            &inline_undo_records_setting, inline_undo_records_setting, 0, INT_MAX,
                            PGC_USERSET, 0, NULL, NULL, NULL);
    DefineCustomBoolVariable("rescind_files.replicate",
                             "Whether a primary logs its files' changes, and a standby replays them.",
                             NULL, &replicate_setting, false, PGC_POSTMASTER, 0, NULL, NULL, NULL);
    DefineCustomBoolVariable("rescind_files.tables_only", "Lets replay go on without files.",
                             "The root is then stale until it is seeded again.", &tables_only_setting,
                             false, PGC_SIGHUP, 0, NULL, NULL, NULL);
    MarkGUCPrefixReserved("rescind_files");
}
