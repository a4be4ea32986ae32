/* The top command: the figures of shared objects and their rates, over and over. */
#include "tool.h"

#include <poll.h>
#include <signal.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

/* Rates need two looks, and the first frame should not keep anyone waiting. In seconds. */
#define FIRST_DELAY 0.25

static uintptr_t page_size;

/* Reading a segment that somebody has just truncated raises SIGBUS. Let it read zeros instead. */
static void map_zeros(int number, siginfo_t *fault, void *unused)
{
    (void)unused;
    char *page = (char *)fault->si_addr - (uintptr_t)fault->si_addr % page_size;
    if (fault->si_code != BUS_ADRERR ||
        mmap(page, page_size, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) ==
            MAP_FAILED) {
        signal(number, SIG_DFL);
        raise(number);
    }
}

/* Ctrl-Z must wait until the objects have been let go. */
static object_list look(const request *asked)
{
    sigset_t stop, usual;
    sigemptyset(&stop);
    sigaddset(&stop, SIGTSTP);
    sigprocmask(SIG_BLOCK, &stop, &usual);
    object_list found = find_objects(asked->paths, asked->path_count);
    sigprocmask(SIG_SETMASK, &usual, NULL);
    return found;
}

static bool matches_any(const object_list *found, const char *pattern)
{
    for (size_t i = 0; i < found->count; i++)
        if (is_called(found->objects[i].name, pattern))
            return true;
    return false;
}

static void print_frame(FILE *out, const request *asked, const object_list *found, int width)
{
    char clock[16];
    strftime(clock, sizeof clock, "%T", localtime_r(&(time_t){time(NULL)}, &(struct tm){0}));
    int64_t bytes = 0;
    for (size_t i = 0; i < found->count; i++)
        bytes += found->objects[i].bytes;
    fprintf(out, "tdict top at %s: %zu object%s, %s\n", clock, found->count,
            found->count == 1 ? "" : "s", as_size(bytes).text);
    for (int i = 0; i < asked->path_count; i++) {
        if (matches_any(found, asked->paths[i]))
            continue;
        fputs("nothing is called ", out);
        print_escaped(out, asked->paths[i], strlen(asked->paths[i]), AS_TEXT);
        fputc('\n', out);
    }
    for (object_kind kind = 0; kind < OBJECT_KINDS; kind++)
        print_table_of(out, found, kind, true, width);
}

static void print_json_frame(const object_list *found)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    printf("{\"time\": %.3f, ", (double)now.tv_sec + 1e-9 * (double)now.tv_nsec);
    print_json_objects(stdout, found, true);
    puts("}");
}

static void draw_frame(const request *asked, const object_list *found)
{
    text_stream frame;
    print_frame(begin_text(&frame), asked, found, screen_width());
    char *lines = end_text(&frame);
    draw_screen(lines);
    free(lines);
}

/* False if the user has asked to quit. */
static bool pause_for(double delay, bool on_screen)
{
    if (on_screen)
        return await_key(delay) != 'q';
    poll(NULL, 0, (int)ceil(1000 * delay));
    return true;
}

int top(const request *asked)
{
    page_size = (uintptr_t)sysconf(_SC_PAGESIZE);
    sigaction(SIGBUS, &(struct sigaction){.sa_sigaction = map_zeros, .sa_flags = SA_SIGINFO}, NULL);
    bool on_screen = !asked->json && has_screen();
    setvbuf(stdout, NULL, _IOFBF, 0); /* a frame at a time, which does not flicker */
    object_list before = look(asked);
    for (int64_t frame = 0; !asked->frames || frame < asked->frames; frame++) {
        if (!pause_for(frame ? asked->delay : MIN(asked->delay, FIRST_DELAY), on_screen))
            break;
        object_list now = look(asked);
        find_rates(&now, &before);
        free_objects(&before);
        before = now;
        if (asked->json) {
            print_json_frame(&now);
        } else if (on_screen) {
            draw_frame(asked, &now);
        } else {
            fputs(frame ? "\n" : "", stdout);
            print_frame(stdout, asked, &now, INT_MAX);
        }
        if (fflush(stdout))
            break;
    }
    free_objects(&before);
    return EXIT_SUCCESS;
}
