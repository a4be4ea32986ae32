/* What reading and writing a memmap directory have in common. */
#include "io/memmap_dir.h"

#include <stdio.h>

bool tdi_escaped_name(tdi_name key, const char *suffix, tdi_file_name *out)
{
    bool only_dots = key.length <= 2 && memcmp(key.text, "..", key.length) == 0;
    size_t used = 0, room = sizeof out->text - strlen(suffix);
    if (!key.length)
        out->text[used++] = '%';
    for (size_t i = 0; i < key.length; i++) {
        unsigned char byte = (unsigned char)key.text[i];
        bool escaped = only_dots || byte <= ' ' || byte == 0x7F || strchr("/\\<>:\"|?*%", byte);
        if (used + (escaped ? 3 : 1) >= room)
            return false;
        if (escaped)
            used += (size_t)snprintf(out->text + used, 4, "%%%02X", byte);
        else
            out->text[used++] = (char)byte;
    }
    memcpy(out->text + used, suffix, strlen(suffix) + 1);
    return true;
}

tdict_status tdi_parse_meta(const tdi_buffer *text, int64_t *budget, tdi_json **out)
{
    TDI_AUTO_JSON tdi_json *meta = NULL;
    TDI_TRY(tdi_json_parse_within(text->data, text->size, budget, &meta));
    if (!tdi_json_word(tdi_json_get(meta, "_type")))
        return tdi_fail(TDICT_E_FORMAT, "it has no \"_type\", so tensordict did not write it");
    *out = TDI_TAKE(meta);
    return TDICT_OK;
}
