/* The commands for named segments: shm and gc. */
#include "tool.h"

static void print_segment(const tdict_segment_info *segment, void *unused)
{
    (void)unused;
    printf("%10s  %-6s  ", as_size(segment->bytes).text, segment->in_use ? "in use" : "dead");
    print_escaped(stdout, segment->name, strlen(segment->name), AS_TEXT);
    putchar('\n');
}

int list_segments(const request *asked)
{
    (void)asked;
    printf("%10s  %-6s  %s\n", "size", "state", "name");
    MUST(tdict_shm_list(print_segment, NULL));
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
