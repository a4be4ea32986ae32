/* What reading and writing a memmap directory have in common. */
#include "io/formats/memmap_dir.h"

#include "base/utf8.h"

#include <ctype.h>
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
    TDI_TRY(tdi_json_parse_repetitive(text->data, text->size, budget, &meta));
    if (!tdi_json_word(tdi_json_get(meta, "_type")))
        return tdi_fail(TDICT_E_FORMAT, "it has no \"_type\", so tensordict did not write it");
    *out = TDI_TAKE(meta);
    return TDICT_OK;
}

/* The reverse of tdi_escaped_name(), spelled for tdi_json_get(). */
static tdi_file_name unescaped(const char *name)
{
    tdi_file_name key = {0};
    char *to = key.text;
    for (const char *at = strcmp(name, "%") ? name : ""; *at;) {
        if (*at != '%' || !isxdigit((unsigned char)at[1]) || !isxdigit((unsigned char)at[2])) {
            *to++ = *at++;
            continue;
        }
        char byte = (char)strtol((char[]){at[1], at[2], '\0'}, NULL, 16);
        to = stpcpy(to, byte ? (char[]){byte, '\0'} : TDI_JSON_NUL);
        at += 3;
    }
    return key;
}

static bool has_entry(const tdi_json *meta, const char *key, const char *suffix)
{
    const tdi_json *entry = tdi_json_get(meta, key);
    return tdi_json_is_object(entry) && tdi_json_has(entry, "type") == !*suffix;
}

static bool names_entry(const tdi_json *meta, const char *name, const char *suffix)
{
    if (!tdi_name_ends_with(tdi_name_of(name), suffix))
        return false;
    tdi_file_name raw;
    snprintf(raw.text, sizeof raw.text, "%.*s", (int)(strlen(name) - strlen(suffix)), name);
    tdi_file_name key = unescaped(raw.text);
    return has_entry(meta, raw.text, suffix) || has_entry(meta, key.text, suffix);
}

static bool holds_objects(const char *name)
{
    return !strcmp(name, TDI_PICKLE_FILE) || !strcmp(name, "pickle.pkl") ||
           !strcmp(name, "json_types.json");
}

bool tdi_meta_describes(const tdi_json *meta, const char *name, bool is_directory)
{
    const char *class_name = tdi_json_word(tdi_json_get(meta, "_type"));
    if (!class_name || !tdi_name_starts_with(tdi_name_of(class_name), tdi_name_of("<class '")))
        return false;
    bool is_dense = strcmp(class_name, TDI_CLASS_DENSE) == 0;
    if (!is_directory)
        return strcmp(name, TDI_META_FILE) == 0 || (!is_dense && holds_objects(name)) ||
               names_entry(meta, name, TDI_LEAF_SUFFIX) ||
               names_entry(meta, name, TDI_SHAPES_SUFFIX);
    bool is_entry = names_entry(meta, name, "");
    if (is_dense || is_entry)
        return is_entry;
    if (tdi_json_integer(tdi_json_get(meta, "stack_dim"), &(int64_t){0}))
        return !name[strspn(name, "0123456789")];
    return strcmp(name, TDI_WRAPPED) == 0 || strcmp(name, TDI_SOURCE) == 0;
}
