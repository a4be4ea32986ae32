/* What the tests of IPC handles share: a receiver, forked before the test has mapped anything. */
#ifndef TESTS_SUPPORT_IPC_HANDLE_H
#define TESTS_SUPPORT_IPC_HANDLE_H

#include "board.h"
#include "kinds.h"

#include <tdict/binding.h>

/* Its tests fail if the receiver is left with a descriptor or a mapping. */
TCase *add_ipc_handle_case(Suite *suite, const char *name);

#define AUTO_IPC_HANDLE __attribute__((cleanup(release_ipc_handle_at)))
void release_ipc_handle_at(tdict_ipc_handle **handle);

tdict_ipc_handle *ipc_handle_of(const tdict *td);
size_t size_of_ipc_handle(const tdict *td);
size_t descriptors_for(const tdict *td);

/* In this process. */
tdict_status open_ipc_handle(const tdict_ipc_handle *handle, tdict **out);
tdict *round_trip(const tdict *td);

/* Kind, lock, backing, which entries are read-only, and contents. It lasts until the test ends. */
const char *all_about(const tdict *td);

/* These three give all_about() the dict that the receiver then has, or else its error. */
const char *deliver(const tdict *td);
const char *deliver_with(const tdict_ipc_handle *handle, int only_fd); /* in place of its own */
const char *deliver_by_path(const tdict_ipc_handle *handle);
const char *in_receiver(tdict_status (*act)(tdict **held));

/* For in_receiver(). */
tdict_status look(tdict **held);
tdict_status let_go(tdict **held);
tdict_status fill_with_7(tdict **held);

/* It comes out the same, both here and in the receiver. */
void assert_arrives(const tdict *td);

/* That, and then each of the three sees the others' writes. */
void assert_aliases(tdict *td);

#define ASSERT_SAYS(text, words)                                                                   \
    do {                                                                                           \
        const char *said_ = (text);                                                                \
        ck_assert_msg(strstr(said_, words), "no \"%s\" in: %.1500s", words, said_);                \
    } while (0)

#endif
