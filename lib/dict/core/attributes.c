#include "dict/core/attributes.h"

#include "base/utf8.h"
#include "dict/edit/edit.h"
#include "dict/edit/lock.h"

enum { METADATA, CLASS };

struct tdi_attribute {
    tdi_refs refs;
    tdi_table *keys; /* of a class; its entries have only their fields */
    char text[];
};

void tdi_attribute_release(tdi_attribute *attribute)
{
    if (!attribute || !tdi_ref_drop(&attribute->refs, 1))
        return;
    tdi_table_release(attribute->keys);
    free(attribute);
}

static void put_attribute(tdi_table *table, int kind, tdi_attribute *attribute)
{
    if (attribute)
        tdi_ref_add(&attribute->refs, 1);
    tdi_attribute_release(table->attributes[kind]);
    table->attributes[kind] = attribute;
}

void tdi_share_each_attribute(tdi_table *to, const tdi_table *from)
{
    put_attribute(to, METADATA, from->attributes[METADATA]);
    put_attribute(to, CLASS, from->attributes[CLASS]);
}

tdict_status tdi_copy_attributes(tdict *td, const tdict *from)
{
    if (td->table && from->table &&
        (tdi_has_attributes(td->table) || tdi_has_attributes(from->table))) {
        TDI_TRY(tdi_own_table(td));
        tdi_share_each_attribute(td->table, from->table);
    } else if (!td->table && !from->table && tdi_child_count(td) == tdi_child_count(from)) {
        TDI_EACH_CHILD (member, td)
            TDI_TRY(tdi_copy_attributes(member, tdi_child_at(from, member_at)));
    }
    return TDICT_OK;
}

static tdict_status add_keys(tdi_table *keys, const tdi_table *from)
{
    TDI_EACH_ENTRY (entry, from) {
        size_t position;
        if (tdi_table_find_field(keys, entry->field))
            continue;
        TDI_TRY(tdi_table_extend(keys, entry->field, &position));
        tdi_table_fill(keys, position, (tdi_entry){.field = tdi_field_retain(entry->field)});
    }
    return TDICT_OK;
}

static tdict_status collect_keys(tdi_table *keys, const tdict *td)
{
    if (td->parent || td->table)
        return td->parent ? collect_keys(keys, td->parent) : add_keys(keys, td->table);
    TDI_EACH_CHILD (member, td)
        TDI_TRY(collect_keys(keys, member));
    return TDICT_OK;
}

static void attach(tdict *td, int kind, tdi_attribute *attribute)
{
    if (td->parent)
        return attach(td->parent, kind, attribute);
    if (td->table)
        return put_attribute(td->table, kind, attribute);
    TDI_EACH_CHILD (member, td)
        attach(member, kind, attribute);
}

static tdict_status set_attribute(tdict *td, int kind, tdi_name text)
{
    if (!text.length)
        return attach(td, kind, NULL), TDICT_OK;
    if (memchr(text.text, '\0', text.length) || !tdi_utf8_valid(text.text, text.length))
        return tdi_fail(TDICT_E_ARG, "the %s is not UTF-8 text",
                        kind == CLASS ? "name of the class" : "metadata");
    tdi_attribute *attribute = calloc(1, sizeof *attribute + text.length + 1);
    if (!attribute)
        return tdi_no_memory();
    attribute->refs = 1;
    memcpy(attribute->text, text.text, text.length);
    tdict_status status =
        kind == CLASS ? tdi_table_new(TDICT_NO_DIMS, 0, &attribute->keys) : TDICT_OK;
    if (!status && attribute->keys)
        status = collect_keys(attribute->keys, td);
    if (!status)
        attach(td, kind, attribute);
    tdi_attribute_release(attribute);
    return status;
}

tdict_status tdi_attach_metadata(tdict *td, tdi_name json)
{
    return set_attribute(td, METADATA, json);
}

/* Writers repeat it for each member of a stack, hence the limit. */
tdict_status tdi_attach_class(tdict *td, tdi_name name)
{
    if (name.length > TDICT_MAX_KEY_BYTES)
        return tdi_fail(TDICT_E_LIMIT, "a class name of %zu bytes is over the limit of %d",
                        name.length, TDICT_MAX_KEY_BYTES);
    return set_attribute(td, CLASS, name);
}

tdict_status tdi_own_attributes(tdict *td)
{
    if (td->locked)
        return tdi_locked();
    td->changed = tdi_new_walk();
    if (td->parent || td->table)
        return td->parent ? tdi_own_attributes(td->parent) : tdi_own_table(td);
    TDI_EACH_CHILD (member, td)
        TDI_TRY(tdi_own_attributes(member));
    return TDICT_OK;
}

tdict_status tdict_set_class_name(tdict *td, const char *name)
{
    TDI_REQUIRE(td);
    TDI_TRY(tdi_own_attributes(td));
    return tdi_attach_class(td, tdi_name_of(name ? name : ""));
}

static const char *own_text(const tdi_table *table, int kind)
{
    const tdi_attribute *attribute = table->attributes[kind];
    if (attribute && attribute->keys)
        TDI_EACH_ENTRY (entry, table)
            if (!tdi_table_find_field(attribute->keys, entry->field))
                return NULL;
    return attribute ? attribute->text : NULL;
}

static const char *text_of(const tdict *td, int kind)
{
    if (td->parent)
        return text_of(td->parent, kind);
    if (td->table)
        return own_text(td->table, kind);
    const char *common = NULL;
    TDI_EACH_CHILD (member, td) {
        const char *text = text_of(member, kind);
        if (!text || (common && text != common && strcmp(text, common) != 0))
            return NULL;
        common = text;
    }
    return common;
}

const char *tdict_metadata(const tdict *td)
{
    return td ? text_of(td, METADATA) : NULL;
}

const char *tdict_class_name(const tdict *td)
{
    return td ? text_of(td, CLASS) : NULL;
}
