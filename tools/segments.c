/* The commands for named segments: shm and gc. */
#include "tool.h"

static void add_line(table *lines, const object *it)
{
    text_stream stream;
    print_figures(begin_text(&stream), it);
    char *figures = end_text(&stream);
    add_cell(lines, NUMBER, "%s", as_size(it->bytes).text);
    add_cell(lines, TEXT, "%s", it->state);
    add_cell(lines, TEXT, "%s", kind_name(it->kind));
    add_cell(lines, TEXT, "%s", it->name);
    if (*figures)
        add_cell(lines, TEXT, "%s", figures);
    end_row(lines);
    free(figures);
}

static void print_lines(const object_list *found)
{
    static const char *const headings[] = {"size", "state", "kind", "name", "figures"};
    table lines = {0};
    for (size_t i = 0; i < COUNT(headings); i++)
        add_cell(&lines, i ? TEXT : NUMBER, "%s", headings[i]);
    end_row(&lines);
    for (size_t i = 0; i < found->count; i++)
        add_line(&lines, &found->objects[i]);
    finish_table(stdout, &lines, INT_MAX);
}

int list_segments(const request *asked)
{
    object_list found = find_objects(NULL, 0);
    if (asked->json) {
        putchar('{');
        print_json_objects(stdout, &found, false);
        puts("}");
    } else {
        print_lines(&found);
    }
    free_objects(&found);
    return EXIT_SUCCESS;
}

int collect_garbage(const request *asked)
{
    size_t removed;
    MUST(tdict_shm_sweep(&removed));
    if (!asked->quiet)
        printf("removed %zu dead segment%s\n", removed, removed == 1 ? "" : "s");
    return EXIT_SUCCESS;
}
