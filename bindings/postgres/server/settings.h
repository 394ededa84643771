/* Rows for the server's tables of settings. Their names have a dot, so a stock server accepts the
 * same configuration file.
 *
 * Each macro goes just inside the opening brace of one of the server's rows, so it ends by opening
 * that row again.
 */
#ifndef RESCIND_SETTINGS_H
#define RESCIND_SETTINGS_H

#include "rescind/glue.h"
#include "utils/guc_tables.h"

#define RESCIND_ROW(...) __VA_ARGS__}, {

#define RESCIND_BOOL_SETTINGS                                                                    \
    RESCIND_ROW({"rescind.prepared_table", PGC_POSTMASTER, RESOURCES_MEM,                        \
                 "Finds prepared transactions through a hash table.", NULL, GUC_NOT_IN_SAMPLE},  \
                &RescindPreparedSetting, true, NULL, NULL, NULL)

static const struct config_enum_entry RescindBufferDropChoices[] = {
    {"off", RESCIND_DROP_OFF, false},
    {"scan", RESCIND_DROP_SCAN, false},
    {"index", RESCIND_DROP_INDEX, false},
    {NULL, 0, false},
};

#define RESCIND_ENUM_SETTINGS                                                                    \
    RESCIND_ROW({"rescind.buffer_drop", PGC_POSTMASTER, RESOURCES_MEM,                           \
                 "Sets how the buffers of truncated, dropped and flushed relations are found.",  \
                 NULL, GUC_NOT_IN_SAMPLE},                                                       \
                &RescindBufferDropSetting, RESCIND_DROP_INDEX, RescindBufferDropChoices, NULL,   \
                NULL, NULL)

/* The version and the counters are read-only settings, which pg_settings and current_setting()
 * show. A function of their own would be a catalog entry: an existing cluster would lack it, and
 * a stock server could not run it. */

static char *RescindReadOnlyValues[5];

/* The version is stored, where the counters are only shown, so that `postgres -C` prints it. */
static bool RescindStoreVersion(char **value, void **extra pg_attribute_unused(),
                                GucSource source pg_attribute_unused()) {
    RescindFreeSetting(*value);
    *value = RescindCopySetting(rescind_version());
    return *value != NULL;
}

#define RESCIND_READ_ONLY(number, name, store, show, description)               \
    RESCIND_ROW({name, PGC_INTERNAL, PRESET_OPTIONS, description, NULL,         \
                 GUC_NOT_IN_SAMPLE | GUC_DISALLOW_IN_FILE},                     \
                &RescindReadOnlyValues[number], "", store, NULL, show)

#define RESCIND_STRING_SETTINGS                                                                  \
    RESCIND_READ_ONLY(0, "rescind.version", RescindStoreVersion, NULL,                           \
                      "Shows the version of rescind that is linked into the server.")            \
    RESCIND_READ_ONLY(1, "rescind.drops_served", NULL, RescindShowDropsServed,                   \
                      "Shows how many drops and truncations rescind has found the buffers of.")  \
    RESCIND_READ_ONLY(2, "rescind.flushes_served", NULL, RescindShowFlushesServed,               \
                      "Shows how many flushes and evictions rescind has found the buffers of.")  \
    RESCIND_READ_ONLY(3, "rescind.buffers_found", NULL, RescindShowBuffersFound,                 \
                      "Shows how many buffers rescind has found.")                               \
    RESCIND_READ_ONLY(4, "rescind.full_passes", NULL, RescindShowFullPasses,                     \
                      "Shows how often rescind has fallen back to a pass over every buffer.")

#endif
