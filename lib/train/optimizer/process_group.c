/* Stepping in a process group. Once the members have the same mean gradient they need not talk
 * again: the same arithmetic gives each of them the same norm, and so the same clip or skip. */
#include "base/random.h"
#include "base/utf8.h"
#include "train/optimizer/optimizer.h"

#include <inttypes.h>

static void list_parameters(const tdict_optimizer *self, tdi_buffer *config)
{
    TDI_EACH_PARAMETER (p, self) {
        uint64_t whole = 0; /* quoting cuts a long name short */
        tdi_buffer_printf(config, "key ");
        for (tdict_key rest = p->key; rest.count; rest = tdi_key_rest(rest)) {
            tdi_name part = tdi_key_first(rest);
            tdi_buffer_printf(config, "[%s]", TDI_QUOTE(part.text, part.length));
            whole = tdi_mix(whole) + tdi_fingerprint(part.text, part.length);
        }
        tdi_buffer_printf(config, " of shape %s", TDI_SHOW(tdi_parameter_shape(p)));
        if (p->frozen_until)
            tdi_buffer_printf(config, ", frozen until %" PRId64, p->frozen_until);
        tdi_buffer_printf(config, "\t%016" PRIx64 "\n", whole);
    }
    tdi_buffer_printf(config, "no more parameters\n");
}

static void list_settings(const tdict_optimizer *self, tdi_buffer *config)
{
    const tdict_optimizer_opts *opts = &self->opts;
    tdi_buffer_printf(config, "iteration %" PRId64 "\n", self->iteration);
#define SETTING(name) tdi_buffer_printf(config, #name " %.17g\n", (double)opts->name)
    SETTING(algorithm), SETTING(lr), SETTING(weight_decay), SETTING(momentum), SETTING(dampening);
    SETTING(nesterov), SETTING(beta1), SETTING(beta2), SETTING(eps), SETTING(max_norm);
    SETTING(interval), SETTING(iterations), SETTING(scaling), SETTING(scale), SETTING(growth);
    SETTING(backoff), SETTING(growth_interval), SETTING(min_scale);
#undef SETTING
    tdi_buffer_printf(config, "a window of %" PRId64 "\n",
                      tdi_window_at(opts, self->late_start, self->iteration).length);
    tdi_buffer_printf(config, "%" PRId64 " clean updates in a row\n", self->clean_updates);
}

static tdict_status update_config(tdict_optimizer *self)
{
    self->config.failed = false;
    tdi_buffer_truncate(&self->config, self->fixed_config_bytes);
    if (!self->fixed_config_bytes)
        list_parameters(self, &self->config);
    TDI_TRY(tdi_buffer_status(&self->config));
    self->fixed_config_bytes = self->config.size;
    list_settings(self, &self->config);
    return tdi_buffer_status(&self->config);
}

/* `reduce_buffer` has the gradients, and then a float for each parameter: how many members had
 * one. */
static int64_t reduced_floats(const tdict_optimizer *self)
{
    int64_t floats = 0;
    TDI_EACH_PARAMETER (p, self)
        floats += p->will_update ? p->count : 0;
    return floats;
}

tdict_status tdi_prepare_for_group(tdict_optimizer *self)
{
    int64_t bytes = (reduced_floats(self) + (int64_t)self->count) * (int64_t)sizeof(float);
    if (!self->reduce_buffer || self->reduce_buffer->size < bytes) {
        tdi_storage_drop(TDI_TAKE(self->reduce_buffer), 1);
        TDI_TRY(tdi_heap_new(bytes, false, &self->reduce_buffer));
    }
    float *next = (float *)self->reduce_buffer->base;
    TDI_EACH_PARAMETER (p, self) {
        p->group_mean = p->will_update ? next : NULL;
        next += p->will_update ? p->count : 0;
    }
    return update_config(self);
}

tdict_status tdi_all_reduce_gradients(tdict_optimizer *self, const tdi_process_group *group)
{
    int64_t floats = reduced_floats(self);
    float *reduce_buffer = (float *)self->reduce_buffer->base,
          *contributors = reduce_buffer + floats;
    tdi_group_share_pass(self, group->size);
    for (size_t i = 0; i < self->count; i++)
        contributors[i] = self->parameters[i].rows || self->parameters[i].has_sum ? 1 : 0;
    TDI_TRY(group->all_reduce(group, reduce_buffer, floats + (int64_t)self->count));
    for (size_t i = 0; i < self->count; i++)
        self->parameters[i].will_update &= contributors[i] > 0;
    return TDICT_OK;
}
