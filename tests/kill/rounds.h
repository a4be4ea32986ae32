/* Each of these starts a small system, kills and stops its processes, and leaves no actor
 * behind. */
#ifndef TESTS_KILL_ROUNDS_H
#define TESTS_KILL_ROUNDS_H

void board_round(void);
void replay_round(void);
void windows_round(void);
void queue_round(void);
void pool_round(void);
void loader_round(void);

#endif
