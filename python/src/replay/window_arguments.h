/* The arguments that a replay buffer and a loader share. */
#ifndef PYTDICT_REPLAY_WINDOW_ARGUMENTS_H
#define PYTDICT_REPLAY_WINDOW_ARGUMENTS_H

#include "arguments.h"

/* (episode_key, done_key, terminated_key, truncated_key), each of which may be None. */
typedef struct marks_argument {
    key_argument episode, done, terminated, truncated;
} marks_argument;

int to_marks(PyObject *object, marks_argument *out);

/* Set the fields of those names in the options of a buffer or a loader. */
#define SET_MARKS(opts, marks)                                                                     \
    ((opts).episode_key = (marks).episode.key, (opts).done_key = (marks).done.key,                 \
     (opts).terminated_key = (marks).terminated.key, (opts).truncated_key = (marks).truncated.key)

/* None, or what pytdict._replay.windows.window_arguments() gives. */
typedef struct windows_argument {
    const tdict_window_opts *given; /* NULL for None */
    tdict_window_opts opts;
    tdict_window *windows;
    key_argument *keys;
    keys_argument next_keys;
} windows_argument;

int to_windows(PyObject *object, windows_argument *out);
void free_windows(windows_argument *windows);
#define WINDOWS_ARGUMENT(name) CLEANUP(free_windows) windows_argument name = {0}

#endif
