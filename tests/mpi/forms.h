/* The same content in every form that a dict can take. */
#ifndef TESTS_MPI_FORMS_H
#define TESTS_MPI_FORMS_H

#include "ranks.h"

typedef struct formed {
    tdict *td;
    tdict *surroundings; /* `td`, and any rows that lie around it and must stay as they are */
} formed;

extern const int FORMS;
const char *form_name(int form);

/* `content` has two batch dims or more. */
formed in_form(int form, const tdict *content);

/* It holds `content`, and nothing around it has changed. */
#define ASSERT_FORMED(it, form, content)                                                           \
    do {                                                                                           \
        ASSERT_EQUAL((it).td, content);                                                            \
        if ((it).surroundings != (it).td)                                                          \
            ASSERT_EQUAL((it).surroundings, in_form(form, content).surroundings);                  \
    } while (0)

#endif
