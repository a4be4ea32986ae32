#include "io/fs.h"

#include "storage/mapping.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>

tdict_status tdi_write_exactly(int fd, const void *data, int64_t size, int64_t offset)
{
    for (int64_t done = 0; done < size;) {
        ssize_t count = TEMP_FAILURE_RETRY(
            pwrite(fd, (const char *)data + done, (size_t)(size - done), offset + done));
        if (count <= 0)
            return tdi_fail_os(count ? errno : EIO, "cannot write %" PRId64 " bytes", size);
        done += count;
    }
    return TDICT_OK;
}

tdict_status tdi_read_file(int directory, const char *name, int64_t limit, tdi_buffer *out)
{
    TDI_AUTO_CLOSE int fd = tdi_open_file(directory, name, false);
    if (fd < 0)
        return tdi_fail_os(errno, "cannot open");
    struct stat file;
    TDI_TRY(tdi_stat_regular(fd, &file));
    if (file.st_size > limit)
        return tdi_fail(TDICT_E_LIMIT, "%jd bytes are over the limit of %" PRId64,
                        (intmax_t)file.st_size, limit);
    void *room = tdi_buffer_extend(out, (size_t)file.st_size);
    return room ? tdi_read_exactly(fd, room, file.st_size) : tdi_no_memory();
}
