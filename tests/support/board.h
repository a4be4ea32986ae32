/* What the tests of boards share. */
#ifndef TESTS_SUPPORT_BOARD_H
#define TESTS_SUPPORT_BOARD_H

#include "files.h"
#include "tagged_rows.h"

/* A copy is large beside a page, so that a segment's size tells how many it has. */
enum { ROWS = 4, WIDTH = 16384, COPY_BYTES = ROWS * WIDTH * (sizeof(int64_t) + sizeof(uint32_t)) };

#define SHM "/dev/shm"

#define AUTO_BOARD __attribute__((cleanup(release_board_at)))
void release_board_at(tdict_board **board);

/* Its tests fail if they leave a descriptor, a mapping or the segment called `board_name`. */
TCase *add_board_case(Suite *suite);
extern char board_path[], *const board_name;

/* Proof rows whose first tag is `version`; version_in() gives that back, or TORN. */
tdict *new_weights(int64_t version);
int64_t version_in(const tdict *view);

/* A board on which each version is new_weights() of its number. */
tdict_board *new_board(const tdict_place *place);
tdict_status publish_next(tdict_board *board);
void publish(tdict_board *board, int times);
void assert_latest(tdict_board *board, int64_t expected);

/* By the blocks that its segment takes. */
int64_t copies_in(const tdict_board *board);

tdict *latest(tdict_board *board);

#endif
