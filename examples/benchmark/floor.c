/* The floors: plain C on bare memory, with as many threads as the library may use. */
#include "tdbench.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#ifdef __x86_64__
#include <immintrin.h>

__attribute__((target("avx2"))) static size_t stream_lines(char *dst, const char *src, size_t bytes)
{
    size_t at = 0;
    for (; src && at + 32 <= bytes; at += 32)
        _mm256_stream_si256((void *)(dst + at), _mm256_loadu_si256((const void *)(src + at)));
    for (; !src && at + 32 <= bytes; at += 32)
        _mm256_stream_si256((void *)(dst + at), _mm256_setzero_si256());
    _mm_sfence();
    return at;
}
#endif

enum { HUGE_PAGE = 2 << 20, LINE = 64, MAX_THREADS = 256, THREADED_BYTES = 1 << 20, AHEAD = 16 };

static size_t prefetch_lines(char *dst, const char *src, size_t bytes)
{
    enum { LEAD = 2048 };
    size_t at = 0;
    for (; src && at + LEAD < bytes; at += LINE) {
        __builtin_prefetch(src + at + LEAD);
        __builtin_prefetch(dst + at + LEAD, 1);
        memcpy(dst + at, src + at, LINE);
    }
    for (; !src && at + LEAD < bytes; at += LINE) {
        __builtin_prefetch(dst + at + LEAD, 1);
        memset(dst + at, 0, LINE);
    }
    return at;
}

void write_bytes(char *dst, const char *src, size_t bytes, stores how)
{
    size_t done = 0;
#ifdef __x86_64__
    if (how == STREAMING && __builtin_cpu_supports("avx2"))
        done = stream_lines(dst, src, bytes);
#endif
    if (how == PREFETCHING)
        done = prefetch_lines(dst, src, bytes);
    if (src)
        memcpy(dst + done, src + done, bytes - done);
    else
        memset(dst + done, 0, bytes - done);
}

typedef struct share {
    const raw_dict *dst, *src;
    int64_t rows;
    stores how;
    size_t index, of;
    pthread_t thread;
} share;

static void *write_share(void *argument)
{
    const share *mine = argument;
    for (size_t i = 0; i < mine->dst->count; i++) {
        size_t bytes = mine->dst->leaves[i].row_bytes * (size_t)mine->rows;
        size_t each = (bytes / mine->of / LINE + 1) * LINE, begin = MIN(each * mine->index, bytes);
        write_bytes(mine->dst->leaves[i].data + begin,
                    mine->src ? mine->src->leaves[i].data + begin : NULL, MIN(each, bytes - begin),
                    mine->how);
    }
    return NULL;
}

static void write_rows(const raw_dict *dst, const raw_dict *src, int64_t rows, stores how)
{
    share shares[MAX_THREADS];
    size_t threads = dst->row_bytes * (size_t)rows < THREADED_BYTES ? 1 : (size_t)tdict_threads();
    for (size_t i = threads; i--;) {
        shares[i] = (share){dst, src, rows, how, i, threads, 0};
        if (!i)
            write_share(shares);
        else if (pthread_create(&shares[i].thread, NULL, write_share, &shares[i]))
            die("cannot start a thread");
    }
    for (size_t i = 1; i < threads; i++)
        pthread_join(shares[i].thread, NULL);
}

static void clone_rows(work *w, stores how)
{
    /* malloc() reuses a small block, and maps a large one afresh. */
    size_t size = w->raw.row_bytes * (size_t)w->count + w->raw.count * LINE;
    size_t alignment = size < 2 * (size_t)HUGE_PAGE ? LINE : HUGE_PAGE;
    char *block = malloc(size + alignment);
    if (!block)
        die("out of memory");
    char *next = block + -(uintptr_t)block % alignment;
    if (alignment == HUGE_PAGE)
        madvise(next, size, MADV_HUGEPAGE);
    raw_dict copy = w->raw;
    copy.leaves = allocate(copy.count, sizeof *copy.leaves);
    for (size_t i = 0; i < copy.count; i++) {
        copy.leaves[i] = (raw_leaf){.data = next, .row_bytes = w->raw.leaves[i].row_bytes};
        next += (copy.leaves[i].row_bytes * (size_t)w->count + LINE - 1) / LINE * LINE;
    }
    write_rows(&copy, &w->raw, w->count, how);
    free(copy.leaves);
    free(block);
}

#define DEFINE_FLOOR(name, suffix, way, call)                                                      \
    void floor_##name##_##suffix(work *w)                                                          \
    {                                                                                              \
        const stores how = way;                                                                    \
        call;                                                                                      \
    }
#define DEFINE_FLOORS(name, call)                                                                  \
    DEFINE_FLOOR(name, plain, PLAIN, call)                                                         \
    DEFINE_FLOOR(name, streaming, STREAMING, call)                                                 \
    DEFINE_FLOOR(name, prefetching, PREFETCHING, call)

DEFINE_FLOORS(clone, clone_rows(w, how))
DEFINE_FLOORS(update, write_rows(&w->raw, &w->raw_other, w->count, how))
DEFINE_FLOORS(copy_out, write_rows(&w->raw_other, &w->raw, w->raw.rows, how))
DEFINE_FLOORS(zero, write_rows(&w->raw, NULL, w->count, how))

void draw_rows(work *w)
{
    for (int i = 0; i < GATHERED_ROWS; i++)
        w->drawn[i] = (int64_t)((next_random(&w->random) >> 32) * (uint64_t)w->raw.rows >> 32);
}

/* One thread, into a buffer that is kept. */
void floor_gather(work *w)
{
    draw_rows(w);
    for (size_t leaf = 0; leaf < w->raw.count; leaf++) {
        const char *src = w->raw.leaves[leaf].data;
        char *dst = w->raw_other.leaves[leaf].data;
        size_t bytes = w->raw.leaves[leaf].row_bytes;
        for (int i = -AHEAD; bytes && i < GATHERED_ROWS; i++) {
            if (i + AHEAD < GATHERED_ROWS) {
                const char *coming = src + (size_t)w->drawn[i + AHEAD] * bytes;
                __builtin_prefetch(coming);
                __builtin_prefetch(coming + MIN(bytes - 1, 2 * (size_t)LINE));
            }
            if (i >= 0)
                memcpy(dst + (size_t)i * bytes, src + (size_t)w->drawn[i] * bytes, bytes);
        }
    }
}
