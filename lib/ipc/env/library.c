#include "ipc/env/library.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

typedef struct library {
    tdict_env env; /* first, so that it leads here */
    char *copied;  /* its names and bounds */
    size_t copied_bytes;
    char path[PATH_MAX];
    int fd; /* keeps this build, for workers that start after a rebuild */
    struct stat file;
    int channel; /* a file through which the definition is passed back */
} library;

static const char *only_in_a_pool(tdict_env_block *block, int64_t begin, int64_t end)
{
    (void)block, (void)begin, (void)end;
    return "only a pool's workers can run a simulator from tdict_env_load()";
}

/* In a worker */

static tdict_status load(const library *self, const tdict_env **out)
{
    struct stat now;
    if (fstat(self->fd, &now) || now.st_size != self->file.st_size ||
        memcmp(&now.st_mtim, &self->file.st_mtim, sizeof now.st_mtim) != 0)
        return tdi_fail(TDICT_E_STATE, "it has been overwritten since it was first loaded");
    /* The path is better, since the library may find others from there. */
    char kept[32];
    snprintf(kept, sizeof kept, "/proc/self/fd/%d", self->fd);
    bool is_there = !stat(self->path, &now) && now.st_ino == self->file.st_ino;
    const char *name = is_there ? self->path : kept;
    void *handle = dlopen(name, RTLD_NOW | RTLD_LOCAL);
    if (!handle) {
        const char *why = dlerror();
        bool has_name = strncmp(why, name, strlen(name)) == 0;
        return tdi_fail(TDICT_E_FORMAT, "cannot load: %s",
                        has_name ? why + strlen(name) + strlen(": ") : why);
    }
    *out = dlsym(handle, "tdict_environment");
    return *out ? TDICT_OK
                : tdi_fail(TDICT_E_FORMAT,
                           "it does not define 'tdict_environment'; see tdict/env.h");
}

tdict_status tdi_env_resolve(const tdict_env *env, const tdict_env **out)
{
    const library *self = (const library *)env;
    *out = env;
    return env->step == only_in_a_pool ? tdi_in_file(load(self, out), self->path) : TDICT_OK;
}

/* Append `bytes` of what `pointer` points to, and give their offset in its place. */
static void *stow(FILE *file, const void *pointer, size_t bytes)
{
    enum { ALIGNMENT = sizeof(double) };
    if (!pointer)
        return NULL;
    long offset = (ftell(file) + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    fseek(file, offset, SEEK_SET);
    fwrite(pointer, 1, bytes, file);
    return (void *)offset; /* NOLINT(performance-no-int-to-ptr) */
}

static void stow_spaces(FILE *file, tdict_space *list)
{
    TDI_EACH_SPACE (it, list) {
        size_t bytes = (size_t)tdi_space_elements(it) * sizeof(double);
        it->name = stow(file, it->name, it->name ? strlen(it->name) + 1 : 0);
        it->lows = stow(file, it->lows, bytes);
        it->highs = stow(file, it->highs, bytes);
    }
}

static tdict_status describe(tdict_task *task)
{
    const library *self = task->context;
    const tdict_env *env;
    TDI_TRY(load(self, &env));
    TDI_TRY(tdi_env_check(env));
    tdict_env copy = *env;
    FILE *file = fdopen(self->channel, "w");
    if (!file)
        return tdi_no_memory();
    fseek(file, sizeof copy, SEEK_SET);
    stow_spaces(file, copy.observation);
    stow_spaces(file, copy.action);
    stow_spaces(file, copy.info);
    fseek(file, 0, SEEK_SET);
    fwrite(&copy, sizeof copy, 1, file);
    return ferror(file) | fclose(file) ? tdi_no_memory() : TDICT_OK;
}

/* In the owner */

static const void *unstow(const library *self, const void *offset)
{
    return offset ? self->copied + (uintptr_t)offset : NULL;
}

static void unstow_spaces(const library *self, tdict_space *list)
{
    TDI_EACH_SPACE (it, list) {
        it->name = unstow(self, it->name);
        it->lows = unstow(self, it->lows);
        it->highs = unstow(self, it->highs);
    }
}

static tdict_status read_definition(library *self)
{
    struct stat channel;
    void *bytes = fstat(self->channel, &channel) ? MAP_FAILED
                                                 : mmap(NULL, (size_t)channel.st_size, PROT_READ,
                                                        MAP_PRIVATE, self->channel, 0);
    if (bytes == MAP_FAILED)
        return tdi_fail_os(errno, "cannot read its definition");
    self->copied = bytes;
    self->copied_bytes = (size_t)channel.st_size;
    self->env = *(const tdict_env *)bytes;
    self->env.open = NULL;
    self->env.close = NULL;
    self->env.reset = self->env.step = only_in_a_pool;
    unstow_spaces(self, self->env.observation);
    unstow_spaces(self, self->env.action);
    unstow_spaces(self, self->env.info);
    return TDICT_OK;
}

static tdict_status ask_a_worker(library *self)
{
    tdict_pool *pool;
    TDI_TRY(
        tdict_pool_new(TDICT_OPTS(tdict_pool_opts, .workers = 1, .run = describe, .context = self),
                       TDICT_FOREVER, &pool));
    tdict_status status = tdict_pool_run(pool, 0, TDICT_FOREVER);
    const tdict_failure_info *failure = tdict_pool_failure(pool);
    if (failure && failure->status)
        status = tdi_fail(failure->status, "%s", failure->text);
    else if (failure)
        status = tdi_fail(TDICT_E_WORKER, "the process that loaded it %s%s",
                          failure->signal ? "was " : "", failure->text);
    TDI_KEEP_ERROR(tdict_pool_release(pool));
    return status;
}

static tdict_status open_library(library *self, const char *path)
{
    if (!realpath(path, self->path) || (self->fd = open(self->path, O_RDONLY | O_CLOEXEC)) < 0 ||
        fstat(self->fd, &self->file))
        return tdi_fail_os(errno, "cannot open");
    TDI_AUTO_CLOSE int channel = self->channel = memfd_create("tdict-env", MFD_CLOEXEC);
    if (channel < 0)
        return tdi_fail_os(errno, "cannot make a file in memory");
    TDI_TRY(ask_a_worker(self));
    return read_definition(self);
}

tdict_status tdict_env_load(const char *path, tdict_env **out)
{
    TDI_RESULT(out);
    TDI_REQUIRE(path);
    library *self = calloc(1, sizeof *self);
    if (!self)
        return tdi_no_memory();
    self->fd = -1;
    tdict_status status = tdi_in_file(open_library(self, path), path);
    if (status)
        TDI_KEEP_ERROR(tdict_env_release(&self->env));
    else
        *out = &self->env;
    return status;
}

void tdict_env_release(tdict_env *env)
{
    library *self = (library *)env;
    if (!self)
        return;
    if (self->copied)
        munmap(self->copied, self->copied_bytes);
    tdi_close_at(&self->fd);
    free(self);
}
