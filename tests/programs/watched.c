/* One object of each kind, for test_top.py to watch. Their names are the argument and a word. Each
 * letter on stdin is a command, which is echoed when it has been done. */
#include <stdio.h>
#include <stdlib.h>
#include <tdict/tdict.h>
#include <unistd.h>

#define MUST(call)                                                                                 \
    ((call) ? (fprintf(stderr, "%s: %s\n", #call, tdict_last_error()), exit(1)) : (void)0)

enum { PATIENCE = 60, UNTIL_CANCELLED = 1 };

static const char *prefix;
static tdict *rows, *shared;
static tdict_replay *replay;
static tdict_queue *queue;
static tdict_board *board;
static tdict_pool *pool;

static const char *name(const char *word)
{
    static char text[64];
    snprintf(text, sizeof text, "%s%s", prefix, word);
    return text;
}

static tdict_status run(tdict_task *task)
{
    while (task->command == UNTIL_CANCELLED && !tdict_task_cancelled(task))
        usleep(1000);
    return TDICT_OK;
}

/* The pool comes first, so that its workers do not keep the segments in use. */
static void start(void)
{
    MUST(tdict_pool_new(TDICT_OPTS(tdict_pool_opts, .workers = 2, .run = run, .name = name("pool")),
                        PATIENCE, &pool));
    MUST(tdict_new(TDICT_SHAPE(2), &rows));
    MUST(tdict_add(rows, TDICT_KEY("x"), TDICT_FLOAT32, TDICT_SHAPE(3)));
    MUST(tdict_set_json(rows, TDICT_KEY("note"), "\"hello\""));
    MUST(tdict_clone(rows, TDICT_IN_SHM(name("dict")), &shared));
    MUST(tdict_replay_new(rows, 10, TDICT_IN_SHM(name("replay")), NULL, &replay));
    MUST(tdict_queue_new(rows, 8, TDICT_IN_SHM(name("queue")), &queue));
    MUST(tdict_board_new(rows, TDICT_IN_SHM(name("board")), &board));
}

static void work(void)
{
    MUST(tdict_replay_extend(replay, rows, PATIENCE, NULL));
    for (int i = 0; i < 3; i++) {
        MUST(tdict_replay_sample(replay, rows, NULL, PATIENCE));
        MUST(tdict_queue_put(queue, rows, PATIENCE));
    }
    MUST(tdict_queue_get(queue, rows, PATIENCE, NULL));
    MUST(tdict_board_publish(board, rows));
    MUST(tdict_pool_run(pool, 0, PATIENCE));
}

static void finish(void)
{
    tdict_pool_release(pool);
    tdict_board_release(board);
    tdict_queue_release(queue);
    tdict_replay_release(replay);
    tdict_release(shared);
    tdict_release(rows);
}

int main(int argc, char **argv)
{
    prefix = argv[argc - 1];
    for (int command; (command = getchar()) != EOF; putchar(command), fflush(stdout)) {
        if (command == 's')
            start();
        else if (command == 'w')
            work();
        else if (command == 'b')
            MUST(tdict_pool_send(pool, 1, UNTIL_CANCELLED));
        else if (command == 'r')
            MUST(tdict_pool_restart(pool, 1, PATIENCE));
        else if (command == 'c')
            MUST(tdict_queue_close(queue));
    }
    finish();
}
