/* An optimizer's state as a dict, and back. docs/reference/native-format.md describes it. */
#include "dict/tensor/tensor.h"
#include "train/optimizer/optimizer.h"

#include <inttypes.h>
#include <tdict/write.h>

enum { STATE_VERSION = 2 };

/* Far enough from overflow for any run to go on. */
static const int64_t most_steps = INT64_MAX / 2;

typedef struct numbers {
    int64_t version, algorithm, iteration, interval, iterations, nesterov;
    int64_t scaling, growth_interval, clean_updates;
    int64_t late_start; /* left out unless it matters */
    double lr, weight_decay, momentum, dampening, beta1, beta2, eps, max_norm;
    double scale, growth, backoff, min_scale;
} numbers;

/* The options that are saved just as they are, each with the version that brought it. */
#define EACH_OPTION(X)                                                                             \
    X(interval, INT64, 1), X(iterations, INT64, 1), X(lr, FLOAT64, 1), X(scaling, INT64, 1),       \
        X(scale, FLOAT64, 1), X(growth, FLOAT64, 1), X(backoff, FLOAT64, 1),                       \
        X(min_scale, FLOAT64, 1), X(growth_interval, INT64, 1), X(weight_decay, FLOAT64, 2),       \
        X(momentum, FLOAT64, 2), X(dampening, FLOAT64, 2), X(nesterov, INT64, 2),                  \
        X(beta1, FLOAT64, 2), X(beta2, FLOAT64, 2), X(eps, FLOAT64, 2), X(max_norm, FLOAT64, 2)

#define FIELD(name, dtype, since)                                                                  \
    {                                                                                              \
#name, offsetof(numbers, name), TDICT_##dtype, since                                       \
    }

static const struct {
    const char *name;
    size_t offset;
    tdict_dtype dtype;
    int since;
} fields[] = {FIELD(version, INT64, 1), FIELD(algorithm, INT64, 1), FIELD(iteration, INT64, 1),
              FIELD(clean_updates, INT64, 1), EACH_OPTION(FIELD)};

static numbers numbers_of(const tdict_optimizer *self)
{
#define FROM_OPTS(name, dtype, since) .name = self->opts.name
    return (numbers){.version = STATE_VERSION,
                     .algorithm = self->opts.algorithm,
                     .iteration = self->iteration,
                     .clean_updates = self->clean_updates,
                     EACH_OPTION(FROM_OPTS)};
}

static const char *part_name(const tdict_optimizer *self, tdi_part part)
{
    if (part == TDI_FIRST_MOMENT)
        return self->opts.algorithm == TDICT_SGD ? "momentum_buffer" : "exp_avg";
    return part == TDI_SECOND_MOMENT ? "exp_avg_sq" : "accumulated";
}

/* A parameter's key under the name of a section. */
typedef struct path {
    const char *parts[TDICT_MAX_DEPTH + 1];
    size_t lengths[TDICT_MAX_DEPTH + 1];
} path;

static tdict_key join(path *room, const char *section, tdict_key key)
{
    room->parts[0] = section;
    room->lengths[0] = strlen(section);
    size_t count = 1;
    for (; key.count; key = tdi_key_rest(key), count++) {
        room->parts[count] = tdi_key_first(key).text;
        room->lengths[count] = tdi_key_first(key).length;
    }
    return (tdict_key){count, room->parts, room->lengths};
}

#define KEY_IN(section, p) join(&(path){0}, section, (p)->key)

/* Saving */

static tdict_status put_number(tdict *state, tdict_key key, tdict_dtype dtype, const void *value)
{
    TDI_TRY(tdict_add(state, key, dtype, TDICT_NO_DIMS));
    return tdict_set_(state, key, TDICT_ARRAY(value, dtype, TDICT_NO_DIMS));
}

static tdict_status put_leaf(tdict *state, tdict_key key, const tdi_leaf *leaf)
{
    tdict_tensor *tensor;
    TDI_TRY(tdi_tensor_of_leaf(leaf, &tensor));
    tdict_status status = tdict_set(state, key, tensor);
    tdict_tensor_release(tensor);
    return status;
}

static tdict_status put_parameter(const tdict_optimizer *self, const tdi_parameter *p, tdict *state)
{
    tdi_leaf leaf;
    TDI_TRY(tdi_find_leaf(self->td, p->key, TDICT_LEAF, &leaf));
    if (leaf.is_stale) /* a checkpoint of it would have old values */
        return tdi_in_path(tdi_stale(), p->key);
    TDI_TRY(put_leaf(state, KEY_IN("parameters", p), &leaf));
    if (p->steps)
        TDI_TRY(put_number(state, KEY_IN("step", p), TDICT_INT64, &p->steps));
    if (p->frozen_until)
        TDI_TRY(put_number(state, KEY_IN("frozen_until", p), TDICT_INT64, &p->frozen_until));
    int moments = p->steps ? tdi_moment_count(&self->opts) : 0;
    for (tdi_part part = 0; part < TDI_PARTS; part++) {
        if (part == TDI_SUM ? p->has_sum : (int)part < moments) {
            tdi_part_leaf(p, part, &leaf);
            TDI_TRY(put_leaf(state, KEY_IN(part_name(self, part), p), &leaf));
        }
    }
    return TDICT_OK;
}

tdict_status tdict_optimizer_state(const tdict_optimizer *optimizer, tdict **out)
{
    TDI_RESULT(out);
    TDI_REQUIRE(optimizer);
    const numbers now = numbers_of(optimizer);
    TDI_AUTO_DICT tdict *state = NULL;
    TDI_TRY(tdict_new(TDICT_NO_DIMS, &state));
    for (size_t i = 0; i < TDI_COUNT(fields); i++)
        TDI_TRY(put_number(state, TDICT_KEY(fields[i].name), fields[i].dtype,
                           (const char *)&now + fields[i].offset));
    if (optimizer->late_start > now.iteration - now.iteration % now.interval)
        TDI_TRY(put_number(state, TDICT_KEY("late_start"), TDICT_INT64, &optimizer->late_start));
    TDI_EACH_PARAMETER (p, optimizer)
        TDI_TRY(put_parameter(optimizer, p, state));
    *out = TDI_TAKE(state);
    return TDICT_OK;
}

/* Loading */

static tdict_status check_entry(const tdict *state, tdict_key key, tdict_dtype dtype,
                                tdict_shape shape)
{
    tdict_entry_info found;
    TDI_TRY(tdict_describe(state, key, &found));
    if (found.kind != TDICT_LEAF)
        return tdi_in_path(tdi_wrong_kind(found.kind, TDICT_LEAF), key);
    if (found.dtype != dtype)
        return tdi_in_path(tdi_fail(TDICT_E_DTYPE, "it is %s, where %s is needed",
                                    tdict_dtype_name(found.dtype), tdict_dtype_name(dtype)),
                           key);
    return tdi_in_path(tdi_check_shape_is(tdi_shape_of(found.rank, found.shape), shape), key);
}

static tdict_status read_number(const tdict *state, tdict_key key, tdict_dtype dtype, void *out)
{
    TDI_TRY(check_entry(state, key, dtype, TDICT_NO_DIMS));
    return tdict_read(state, key, TDICT_ARRAY(out, dtype, TDICT_NO_DIMS));
}

static tdict_status check_range(int64_t count, int64_t least, int64_t most, tdict_key key)
{
    if (count >= least && count <= most)
        return TDICT_OK;
    return tdi_in_path(tdi_fail(TDICT_E_FORMAT, "%" PRId64 " is out of range", count), key);
}

static const char *algorithm_name(int64_t algorithm)
{
    static const char *const names[] = {"an unknown algorithm", "SGD", "Adam", "AdamW"};
    return names[(uint64_t)algorithm < TDI_COUNT(names) ? algorithm : 0];
}

/* Numbers that the checkpoint's version lacks keep the values that `saved` already has. */
static tdict_status read_numbers(const tdict *state, numbers *saved)
{
    int64_t algorithm = saved->algorithm;
    for (size_t i = 0; i < TDI_COUNT(fields) && fields[i].since <= saved->version; i++) {
        TDI_TRY(read_number(state, TDICT_KEY(fields[i].name), fields[i].dtype,
                            (char *)saved + fields[i].offset));
        if (saved->version < 1 || saved->version > STATE_VERSION)
            return tdi_fail(TDICT_E_UNSUPPORTED,
                            "it has version %" PRId64 ", and this reads 1 to %d", saved->version,
                            STATE_VERSION);
    }
    if (saved->algorithm != algorithm)
        return tdi_fail(TDICT_E_STATE, "it is of %s, and the optimizer is %s",
                        algorithm_name(saved->algorithm), algorithm_name(algorithm));
    TDI_TRY(check_range(saved->iteration, 0, most_steps, TDICT_KEY("iteration")));
    TDI_TRY(check_range(saved->clean_updates, 0, most_steps, TDICT_KEY("clean_updates")));
    TDI_TRY(check_range(saved->scaling, 0, TDICT_SCALE_DYNAMIC, TDICT_KEY("scaling")));
    TDI_TRY(check_range(saved->nesterov, 0, 1, TDICT_KEY("nesterov")));
    if (tdict_contains(state, TDICT_KEY("late_start")))
        TDI_TRY(read_number(state, TDICT_KEY("late_start"), TDICT_INT64, &saved->late_start));
    if (saved->late_start < 0 || saved->late_start > saved->iteration)
        return tdi_fail(TDICT_E_FORMAT, "'late_start' is not from 0 to the iteration");
    return TDICT_OK;
}

/* Choose the options to resume with. Accumulated gradients were divided by the length of their
 * window, so a checkpoint that has any must resume in the same window. */
static tdict_status adopt_numbers(const tdict_optimizer *self, numbers *saved, bool has_sums,
                                  tdict_optimizer_opts *opts)
{
    tdict_optimizer_opts then = self->opts;
#define TO_OPTS(name, dtype, since) then.name = (__typeof__(then.name))saved->name
    EACH_OPTION(TO_OPTS);
    TDI_TRY(tdi_optimizer_opts_check(&then));
    *opts = then;
    if (self->given_interval)
        opts->interval = self->given_interval;
    if (self->given_interval || self->given_iterations || saved->iteration >= then.iterations)
        opts->iterations = self->given_iterations;
    if (opts->iterations && saved->iteration > opts->iterations)
        return tdi_fail(TDICT_E_STATE, "it is at iteration %" PRId64 ", in a run of %" PRId64,
                        saved->iteration, opts->iterations);
    tdi_window was = tdi_window_at(&then, saved->late_start, saved->iteration),
               is = tdi_window_at(opts, saved->late_start, saved->iteration);
    if (was.first == is.first && was.length == is.length)
        return TDICT_OK;
    if (has_sums)
        return tdi_fail(TDICT_E_STATE,
                        "it was saved inside a window of %" PRId64 " iterations, and the "
                        "optimizer's 'interval' and 'iterations' give another",
                        was.length);
    saved->late_start = saved->iteration;
    return TDICT_OK;
}

static tdict_status check_section(const tdict_optimizer *self, const tdict *state, const char *name,
                                  int64_t bytes)
{
    TDI_AUTO_DICT tdict *section = NULL;
    if (!tdict_contains(state, TDICT_KEY(name)))
        return TDICT_OK;
    TDI_TRY(tdict_get_dict(state, TDICT_KEY(name), &section));
    return tdi_in_name(tdi_check_no_others(self, section, bytes), tdi_name_of(name));
}

/* One for each parameter, which stays 0 if the section leaves it out. */
static tdict_status read_counts(const tdict_optimizer *self, const tdict *state,
                                const char *section, int64_t most, int64_t *counts)
{
    int64_t bytes = 0;
    for (size_t i = 0; i < self->count; i++) {
        tdict_key key = KEY_IN(section, &self->parameters[i]);
        if (!tdict_contains(state, key))
            continue;
        TDI_TRY(read_number(state, key, TDICT_INT64, &counts[i]));
        TDI_TRY(check_range(counts[i], 1, most, key));
        bytes += sizeof *counts;
    }
    return check_section(self, state, section, bytes);
}

/* Set `wants` for one part, to what the checkpoint has. */
static tdict_status check_part(tdict_optimizer *self, const tdict *state, const int64_t *steps,
                               int moments, tdi_part part)
{
    int64_t bytes = 0;
    TDI_EACH_PARAMETER (p, self) {
        tdict_key key = KEY_IN(part_name(self, part), p);
        bool found = tdict_contains(state, key);
        bool due = steps[p - self->parameters] && (int)part < moments;
        if (part != TDI_SUM && found && !due)
            return tdi_in_path(tdi_fail(TDICT_E_STATE, "the optimizer would have no use for it"),
                               key);
        if ((p->wants[part] = found || due)) {
            TDI_TRY(check_entry(state, key, TDICT_FLOAT32, tdi_parameter_shape(p)));
            bytes += p->count * (int64_t)sizeof(float);
        }
    }
    return check_section(self, state, part_name(self, part), bytes);
}

static tdict_status check_state(tdict_optimizer *self, const tdict *state, int moments,
                                int64_t *steps)
{
    TDI_EACH_PARAMETER (p, self)
        TDI_TRY(check_entry(state, KEY_IN("parameters", p), TDICT_FLOAT32, tdi_parameter_shape(p)));
    TDI_TRY(check_section(self, state, "parameters", self->floats * (int64_t)sizeof(float)));
    TDI_TRY(read_counts(self, state, "step", most_steps, steps));
    for (tdi_part part = 0; part < TDI_PARTS; part++)
        TDI_TRY(check_part(self, state, steps, moments, part));
    return TDICT_OK;
}

static tdict_status add_parameter_to_txn(const tdict_optimizer *self, const tdi_parameter *p,
                                         const tdict *state, tdi_txn *txn)
{
    tdi_leaf into;
    TDI_TRY(tdi_find_leaf(self->td, p->key, TDICT_LEAF, &into));
    TDI_TRY(tdi_txn_read_entry(txn, state, KEY_IN("parameters", p), &into));
    for (tdi_part part = 0; part < TDI_PARTS; part++) {
        if (p->wants[part]) {
            tdi_part_leaf(p, part, &into);
            TDI_TRY(tdi_txn_read_entry(txn, state, KEY_IN(part_name(self, part), p), &into));
        }
    }
    return TDICT_OK;
}

static tdict_status load(tdict_optimizer *self, const tdict *state)
{
    numbers saved = numbers_of(self);
    tdict_optimizer_opts opts;
    TDI_AUTO_FREE int64_t *steps = calloc(2 * self->count, sizeof *steps);
    if (!steps)
        return tdi_no_memory();
    int64_t *frozen_until = steps + self->count;
    TDI_TRY(read_numbers(state, &saved));
    TDI_TRY(adopt_numbers(self, &saved, tdict_contains(state, TDICT_KEY("accumulated")), &opts));
    TDI_TRY(check_state(self, state, tdi_moment_count(&opts), steps));
    TDI_TRY(read_counts(self, state, "frozen_until", INT64_MAX, frozen_until));
    TDI_TRY(tdi_reserve_parts(self));
    TDI_TXN(txn);
    TDI_TXN(copies);
    TDI_EACH_PARAMETER (p, self) {
        TDI_TRY(add_parameter_to_txn(self, p, state, &txn));
        p->will_update = true;
    }
    TDI_TRY(tdi_add_rounded_copies(self, &copies));
    TDI_TRY(tdi_txn_commit(&txn));

    self->opts = opts;
    self->iteration = saved.iteration;
    self->late_start = saved.late_start;
    self->clean_updates = saved.clean_updates;
    self->fixed_config_bytes = 0; /* that part lists what is frozen */
    TDI_EACH_PARAMETER (p, self) {
        p->steps = steps[p - self->parameters];
        p->has_sum = p->wants[TDI_SUM];
        if (saved.version >= 2)
            p->frozen_until = frozen_until[p - self->parameters];
    }
    tdi_rounding_pass(self);
    return tdi_txn_commit(&copies);
}

tdict_status tdict_optimizer_load_(tdict_optimizer *optimizer, const tdict *state)
{
    TDI_REQUIRE(optimizer);
    TDI_REQUIRE(state);
    TDI_TRY(tdi_find_parameters(optimizer));
    tdict_status status = load(optimizer, state);
    if (status)
        tdi_error_prefix("checkpoint");
    return status;
}
