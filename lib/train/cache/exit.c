/* At exit(), caches that were never released write back to tables that outlast the process. */
#include "base/fork_generation.h"
#include "dict/backing/backing.h"
#include "train/cache/state.h"

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static tdict_cache *caches;

static void lock(void)
{
    pthread_mutex_lock(&mutex);
}

static void unlock(void)
{
    pthread_mutex_unlock(&mutex);
}

/* The caller's own memory may have gone by now, with the stack of main(). */
static tdict_status note_storage(void *outlasts, tdi_storage *storage)
{
    *(bool *)outlasts |= storage->shares_writes;
    return storage->borrowed ? TDICT_E_STATE : TDICT_OK;
}

static void write_all_back(void)
{
    lock();
    for (tdict_cache *cache = caches; cache; cache = cache->next) {
        bool outlasts = false;
        if (cache->generation == tdi_fork_generation() &&
            !tdi_each_storage(cache->table, note_storage, &outlasts) && outlasts)
            tdi_cache_write_back_or_warn(cache);
    }
    unlock();
}

static void set_up(void)
{
    pthread_atfork(lock, unlock, unlock);
    (void)atexit(write_all_back);
}

void tdi_cache_register_at_exit(tdict_cache *cache)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    static atomic_flag had_gpu = ATOMIC_FLAG_INIT;
    pthread_once(&once, set_up);
    /* Again, so as to run before the handler of a driver that has been loaded since. */
    if (cache->gpu != TDI_NO_GPU && !atomic_flag_test_and_set(&had_gpu))
        (void)atexit(write_all_back);
    lock();
    cache->next = caches;
    caches = cache;
    unlock();
}

void tdict_cache_skip_at_exit(tdict_cache *cache)
{
    lock();
    tdict_cache **link = &caches;
    while (*link && *link != cache)
        link = &(*link)->next;
    if (*link)
        *link = cache->next;
    unlock();
}
