/* Stepping in a process group. Once the members have the same mean gradient they need not talk
 * again: the same arithmetic gives each of them the same norm, and so the same clip or skip. */
#include "base/random.h"
#include "base/utf8.h"
#include "train/optimizer/optimizer.h"

#include <inttypes.h>

static void list_parameters(const tdict_optimizer *self, tdi_buffer *terms)
{
    TDI_EACH_PARAMETER (p, self) {
        uint64_t whole = 0; /* quoting cuts a long name short */
        tdi_buffer_printf(terms, "key ");
        for (tdict_key rest = p->key; rest.count; rest = tdi_key_rest(rest)) {
            tdi_name part = tdi_key_first(rest);
            tdi_buffer_printf(terms, "[%s]", TDI_QUOTE(part.text, part.length));
            whole = tdi_mix(whole) + tdi_fingerprint(part.text, part.length);
        }
        tdi_buffer_printf(terms, " of shape %s", TDI_SHOW(tdi_parameter_shape(p)));
        if (p->frozen_until)
            tdi_buffer_printf(terms, ", frozen until %" PRId64, p->frozen_until);
        tdi_buffer_printf(terms, "\t%016" PRIx64 "\n", whole);
    }
    tdi_buffer_printf(terms, "no more parameters\n");
}

static void list_settings(const tdict_optimizer *self, tdi_buffer *terms)
{
    const tdict_optimizer_opts *opts = &self->opts;
    tdi_buffer_printf(terms, "iteration %" PRId64 "\n", self->iteration);
#define SETTING(name) tdi_buffer_printf(terms, #name " %.17g\n", (double)opts->name)
    SETTING(algorithm), SETTING(lr), SETTING(weight_decay), SETTING(momentum), SETTING(dampening);
    SETTING(nesterov), SETTING(beta1), SETTING(beta2), SETTING(eps), SETTING(max_norm);
    SETTING(interval), SETTING(iterations), SETTING(scaling), SETTING(scale), SETTING(growth);
    SETTING(backoff), SETTING(growth_interval), SETTING(min_scale);
#undef SETTING
    tdi_buffer_printf(terms, "a window of %" PRId64 "\n",
                      tdi_window_at(opts, self->late_start, self->iteration).length);
    tdi_buffer_printf(terms, "%" PRId64 " clean updates in a row\n", self->clean_updates);
}

static tdict_status state_terms(tdict_optimizer *self)
{
    self->terms.failed = false;
    tdi_buffer_truncate(&self->terms, self->lasting_terms);
    if (!self->lasting_terms)
        list_parameters(self, &self->terms);
    TDI_TRY(tdi_buffer_status(&self->terms));
    self->lasting_terms = self->terms.size;
    list_settings(self, &self->terms);
    return tdi_buffer_status(&self->terms);
}

/* The pool has the gradients, and then a float for each parameter: how many members had one. */
static int64_t pooled_floats(const tdict_optimizer *self)
{
    int64_t floats = 0;
    TDI_EACH_PARAMETER (p, self)
        floats += p->moves ? p->count : 0;
    return floats;
}

tdict_status tdi_prepare_for_group(tdict_optimizer *self)
{
    int64_t bytes = (pooled_floats(self) + (int64_t)self->count) * (int64_t)sizeof(float);
    if (!self->pool || self->pool->size < bytes) {
        tdi_storage_drop(TDI_TAKE(self->pool), 1);
        TDI_TRY(tdi_heap_new(bytes, false, &self->pool));
    }
    float *next = (float *)self->pool->base;
    TDI_EACH_PARAMETER (p, self) {
        p->pooled = p->moves ? next : NULL;
        next += p->moves ? p->count : 0;
    }
    return state_terms(self);
}

tdict_status tdi_pool_gradients(tdict_optimizer *self, const tdi_process_group *group)
{
    int64_t floats = pooled_floats(self);
    float *pool = (float *)self->pool->base, *givers = pool + floats;
    tdi_pooling_pass(self, group->size);
    for (size_t i = 0; i < self->count; i++)
        givers[i] = self->parameters[i].rows || self->parameters[i].has_sum ? 1 : 0;
    TDI_TRY(group->add_up(group, pool, floats + (int64_t)self->count));
    for (size_t i = 0; i < self->count; i++)
        self->parameters[i].moves &= givers[i] > 0;
    return TDICT_OK;
}
