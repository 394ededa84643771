/* Reporting. The server converts a message to the client's encoding, and raises if it cannot: that
 * would hide an error's cause, and in a commit or an abort it would crash the backend. */
#include "base/messages.h"

#include "mb/pg_wchar.h"

#include "base/waits.h"

/* What a long text keeps of each end. A cause follows its path, so it is the middle that goes. */
#define END_BYTES 200

static char *copy_escaped(char *to, const char *from, size_t size_bytes) {
    for (const char *end = from + size_bytes; from < end; from++)
        to += sprintf(to, IS_HIGHBIT_SET(*from) ? "\\x%02X" : "%c", (unsigned char)*from);
    return to;
}

Printable printable(const char *bytes) {
    size_t length = strlen(bytes), escaped_length = length;
    Printable result = {""};

    for (const char *at = bytes; *at; at++) escaped_length += IS_HIGHBIT_SET(*at) ? 3 : 0;
    if (length < sizeof result.text && pg_get_client_encoding() == GetDatabaseEncoding() &&
        pg_verifymbstr(bytes, length, true)) {
        memcpy(result.text, bytes, length);
    } else if (escaped_length < sizeof result.text) {
        copy_escaped(result.text, bytes, length);
    } else {
        char *rest = stpcpy(copy_escaped(result.text, bytes, END_BYTES), "...");
        copy_escaped(rest, bytes + length - END_BYTES, END_BYTES);
    }
    return result;
}

static int sqlstate_of(const rescind_error *error) {
    switch (error->status) {
    case RESCIND_ERR_ARGUMENT: return errcode(ERRCODE_INVALID_PARAMETER_VALUE);
    case RESCIND_ERR_LIMIT:
    case RESCIND_ERR_FULL: return errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED);
    case RESCIND_ERR_DAMAGED: return errcode(ERRCODE_DATA_CORRUPTED);
    case RESCIND_ERR_DEADLOCK: return errcode(ERRCODE_T_R_DEADLOCK_DETECTED);
    case RESCIND_ERR_NOT_FOUND: return errcode(ERRCODE_UNDEFINED_OBJECT);
    case RESCIND_ERR_OUTSIDE_ROOT:
    case RESCIND_ERR_IRREVERSIBLE: return errcode(ERRCODE_INSUFFICIENT_PRIVILEGE);
    case RESCIND_ERR_UNRESTORED: return errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE);
    case RESCIND_ERR_IO: return errcode_for_file_access();
    default: return errcode(ERRCODE_SYSTEM_ERROR);
    }
}

static int hint_for(rescind_status status) {
    if (status == RESCIND_ERR_UNRESTORED)
        return errhint("Remove the cause and call rescind.drain(), or call rescind.abandon(path).");
    if (status == RESCIND_ERR_OUTCOME_UNKNOWN || status == RESCIND_ERR_REOPEN_NEEDED)
        return errhint("Check the disk, and try the transaction again.");
    return 0;
}

bool succeeded(rescind_status status, int level) {
    end_wait();
    if (status == RESCIND_OK) return true;
    const rescind_error *error = rescind_last_error();

    errno = error->system_error;
    REPORT(level, sqlstate_of(error), errmsg("rescind: %s", printable(error->message).text),
           hint_for(status));
    return false;
}

bool refuse(int level, const char *reason) {
    REPORT(level, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE), errmsg("rescind: %s", reason));
    return false;
}

bool refuse_file(int level, const char *path) {
    REPORT(level, errcode_for_file_access(),
           errmsg("rescind: cannot use \"%s\": %m", printable(path).text));
    return false;
}
