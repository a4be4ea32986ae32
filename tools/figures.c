/* Printing an object's figures: in a line, in a table or as JSON. */
#include "tool.h"

static const struct {
    const char *text, *json;
} kind_names[] = {
    [REPLAY_BUFFER] = {"replay buffer", "replay_buffer"},
    [QUEUE] = {"queue", "queue"},
    [BOARD] = {"board", "board"},
    [UNREADABLE] = {"unreadable", "unreadable"},
    [POOL] = {"pool", "pool"},
    [WORKER] = {"worker", "worker"},
    [DICT] = {"dict", "dict"},
};

const char *kind_name(object_kind kind)
{
    return kind_names[kind].text;
}

static bool has_rate(const figure *it)
{
    return it->type == COUNTER || it->type == SECONDS;
}

static void print_value(FILE *out, const figure *it)
{
    if (it->type == FLAG)
        fputs(it->value ? "true" : "false", out);
    else
        fprintf(out, "%.*f", it->type == SECONDS ? 3 : 0, it->value);
}

void print_figures(FILE *out, const object *self)
{
    if (self->error)
        print_escaped(out, self->error, strlen(self->error), AS_TEXT);
    for (size_t i = 0; i < self->figure_count; i++) {
        if (self->figures[i].type == CAPACITY)
            fputc('/', out);
        else
            fprintf(out, "%s%s=", i ? ", " : "", self->figures[i].name);
        print_value(out, &self->figures[i]);
    }
}

/* As tables */

/* The first word of the heading is the kind, and the names go under it. */
static void add_heading(table *to, const object *model, bool with_rates)
{
    add_cell(to, TEXT, "%s", kind_name(model->kind));
    add_cell(to, TEXT, "state");
    add_cell(to, MINOR_NUMBER, model->kind == POOL || model->kind == WORKER ? "pid" : "bytes");
    if (model->kind == REPLAY_BUFFER || model->kind == QUEUE)
        add_cell(to, NUMBER, "fill");
    if (model->error)
        add_cell(to, TEXT, "reason");
    for (const figure *it = model->figures; it != model->figures + model->figure_count; it++) {
        add_cell(to, it->type == COUNTER ? MINOR_NUMBER : NUMBER, "%s",
                 it->type == SECONDS ? "busy time" : it->name);
        if (with_rates && it->type == COUNTER)
            add_cell(to, NUMBER, "%s/s", it->name);
        else if (with_rates && it->type == SECONDS)
            add_cell(to, NUMBER, "load");
    }
    end_row(to);
}

static void add_number(table *to, double value, int decimals)
{
    static const char prefixes[] = "kMGTPE";
    if (isnan(value)) {
        add_cell(to, NUMBER, "-");
    } else if (value < 1e7) {
        add_cell(to, NUMBER, "%.*f", value < 100 ? decimals : 0, value);
    } else {
        const char *prefix = prefixes;
        for (value /= 1000; value >= 1000 && prefix[1]; prefix++)
            value /= 1000;
        add_cell(to, NUMBER, "%.*f%c", value < 10 ? 2 : 1, value, *prefix);
    }
}

static void add_percentage(table *to, double share)
{
    if (isnan(share))
        add_cell(to, NUMBER, "-");
    else
        add_cell(to, NUMBER, "%.0f%%", 100 * fmin(share, 1));
}

static void add_duration(table *to, double time)
{
    double tenths = floor(10 * time);
    add_cell(to, NUMBER, "%.0f:%02.0f:%04.1f", floor(tenths / 36000), fmod(floor(tenths / 600), 60),
             fmod(tenths, 600) / 10);
}

static void add_row(table *to, const object *self, bool with_rates)
{
    if (self->kind == WORKER)
        add_cell(to, TEXT, "%s[%d]", self->name, self->number);
    else
        add_cell(to, TEXT, "%s", self->name);
    add_cell(to, TEXT, "%s", self->state);
    if (self->pid)
        add_cell(to, NUMBER, "%d", self->pid);
    else
        add_cell(to, NUMBER, "%s", self->kind == WORKER ? "-" : as_size(self->bytes).text);
    if (self->kind == REPLAY_BUFFER || self->kind == QUEUE)
        add_percentage(to, self->fill);
    if (self->error)
        add_cell(to, TEXT, "%s", self->error);
    for (const figure *it = self->figures; it != self->figures + self->figure_count; it++) {
        if (it->type == SECONDS)
            add_duration(to, it->value);
        else if (it->type == FLAG)
            add_cell(to, NUMBER, "%s", it->value ? "yes" : "no");
        else
            add_number(to, it->value, 0);
        if (with_rates && it->type == COUNTER)
            add_number(to, it->rate, 1);
        else if (with_rates && it->type == SECONDS)
            add_percentage(to, it->rate / fmax((double)self->worker_count, 1));
    }
    end_row(to);
}

static void add_if_of_kind(table *to, const object *self, object_kind kind, bool with_rates)
{
    if (self->kind == kind && !to->count)
        add_heading(to, self, with_rates);
    if (self->kind == kind)
        add_row(to, self, with_rates);
    for (size_t i = 0; i < self->worker_count; i++)
        add_if_of_kind(to, &self->workers[i], kind, with_rates);
}

void print_table_of(FILE *out, const object_list *list, object_kind kind, bool with_rates,
                    int width)
{
    table rows = {0};
    for (size_t i = 0; i < list->count; i++)
        add_if_of_kind(&rows, &list->objects[i], kind, with_rates);
    if (rows.count)
        fputc('\n', out);
    finish_table(out, &rows, width);
}

/* As JSON */

static void print_rates(FILE *out, const object *self)
{
    const char *comma = "";
    fputs(", \"per_second\": {", out);
    for (const figure *it = self->figures; it != self->figures + self->figure_count; it++) {
        if (!has_rate(it))
            continue;
        if (isfinite(it->rate))
            fprintf(out, "%s\"%s\": %.6g", comma, it->name, it->rate);
        else
            fprintf(out, "%s\"%s\": null", comma, it->name);
        comma = ", ";
    }
    fputc('}', out);
}

void print_json_figures(FILE *out, const object *self, bool with_rates)
{
    fprintf(out, "\"kind\": \"%s\"", kind_names[self->kind].json);
    if (self->pid)
        fprintf(out, ", \"pid\": %d", self->pid);
    else if (self->kind == WORKER)
        fputs(", \"pid\": null", out);
    if (self->error) {
        fputs(", \"error\": ", out);
        print_json_string(out, self->error, strlen(self->error));
    }
    fputs(", \"figures\": {", out);
    for (size_t i = 0; i < self->figure_count; i++) {
        fprintf(out, "%s\"%s\": ", i ? ", " : "", self->figures[i].name);
        print_value(out, &self->figures[i]);
    }
    fputc('}', out);
    if (with_rates)
        print_rates(out, self);
    for (size_t i = 0; i < self->worker_count; i++) {
        fprintf(out, "%s{\"state\": \"%s\", ", i ? ", " : ", \"workers\": [",
                self->workers[i].state);
        print_json_figures(out, &self->workers[i], with_rates);
        fputs(i + 1 < self->worker_count ? "}" : "}]", out);
    }
}

void print_json_objects(FILE *out, const object_list *list, bool with_rates)
{
    fputs("\"objects\": [", out);
    for (size_t i = 0; i < list->count; i++) {
        const object *it = &list->objects[i];
        fprintf(out, "%s{\"name\": ", i ? ", " : "");
        print_json_string(out, it->name, strlen(it->name));
        fprintf(out, ", \"state\": \"%s\", \"bytes\": %" PRId64 ", ", it->state, it->bytes);
        print_json_figures(out, it, with_rates);
        fputc('}', out);
    }
    fputc(']', out);
}
