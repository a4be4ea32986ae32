/* The library's kernels, with each address checked. */
#include "fake.h"
#include "kernel/train/bag_step.h"

/* A module is a row of this, and belongs to one context. */
#define KERNEL(name) {"tdi_gpu_" #name, tdi_##name##_step},
#define BAG_KERNEL(name) {"tdi_gpu_" #name, NULL},
#define MODULE TDI_BAG_KERNELS(BAG_KERNEL) TDI_GPU_KERNELS(KERNEL)
static const kernel modules[GPUS][16] = {{MODULE}, {MODULE}};
static const char *images[GPUS];

/* In the order of a module's first kernels. */
#define BAG_STEP(name) tdi_##name##_step,
static void (*const bag_steps[])(const tdi_bag_job *, uint64_t) = {TDI_BAG_KERNELS(BAG_STEP)};

/* Streams carry one kind of job, so a bag's rides in place of its dims. */
static tdi_gpu_job wrap_bag_job(const tdi_bag_job *job)
{
    tdi_gpu_job wrapped = {.data = {job->target.data, job->source.data}, .pairs = job->sources};
    _Static_assert(sizeof *job <= sizeof wrapped.dim, "no room for a bag's job");
    memcpy(wrapped.dim, job, sizeof *job);
    return wrapped;
}

int cuModuleLoadData(void **module, const void *image)
{
    ENTER_CONTEXT();
    if (!strstr(image, ".entry"))
        return INVALID_IMAGE;
    images[current_gpu()] = image;
    wait_for_host_functions();
    *module = (void *)modules[current_gpu()];
    return 0;
}

int cuModuleGetFunction(void **function, void *module, const char *name)
{
    ENTER_CONTEXT();
    if (module != modules[current_gpu()])
        return INVALID_HANDLE;
    for (kernel *k = module; k->name; k++)
        if (!strcmp(k->name, name) && strstr(images[current_gpu()], name)) {
            *function = k;
            return 0;
        }
    return NOT_FOUND;
}

int cuLaunchKernel(void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                   unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                   void *stream, void **arguments, void **extra)
{
    ENTER_CONTEXT();
    if ((uintptr_t)function - (uintptr_t)modules[current_gpu()] >= sizeof modules[0])
        return INVALID_HANDLE;
    if (!grid_x || grid_x > INT32_MAX || !block_x || block_x > 1024 || grid_y != 1 || grid_z != 1 ||
        block_y != 1 || block_z != 1 || shared_bytes || !arguments || extra)
        return TDI_CU_INVALID_VALUE;
    if (((const kernel *)function)->step)
        return queue_kernel(function, arguments[0], stream);
    tdi_gpu_job wrapped = wrap_bag_job(arguments[0]);
    return queue_kernel(function, &wrapped, stream);
}

/* One of a kernel's operands, and the region that it was last in. */
typedef struct operand {
    size_t word, bytes;
    bool written;
    region *last;
} operand;

static char *reach(operand *side, const void *address, int gpu)
{
    if (!side->last || !region_holds(side->last, address, side->bytes)) {
        region *r = side->last = region_at(address, side->bytes);
        if (!r || !region_holds(r, address, side->bytes) || (r->gpu != HOST && r->gpu != gpu))
            fault("a kernel on GPU %d cannot reach %zu bytes at %p", gpu, side->bytes, address);
        if (side->written && r->flags & TDI_CU_HOST_READ_ONLY)
            fault("a kernel writes %p, which is registered read-only", address);
    }
    if ((uintptr_t)address & (side->word - 1))
        fault("a kernel uses %p for a word of %zu bytes", address, side->word);
    return contents_at(side->last, address);
}

static operand operand_of(const kernel *which, const tdi_gpu_job *job, int side)
{
    if (which->step == tdi_copy_step)
        return (operand){(size_t)job->word[0], (size_t)job->word[0], !side, NULL};
    if (which->step == tdi_fill_step && side)
        return (operand){1, job->masked, false, NULL};
    size_t word = (size_t)job->word[side];
    return (operand){word, word << job->is_complex[side], !side, NULL};
}

static void *reach_list(const void *list, int64_t count, size_t size, size_t word, int gpu)
{
    operand all = {word, (size_t)count * size, false, NULL};
    return list && count ? reach(&all, list, gpu) : (void *)list;
}

/* Check the rows that are listed, or else the first `count`. Returns the highest. */
static int64_t reach_rows(tdi_rows *rows, const int64_t *list, int64_t count, operand row, int gpu)
{
    tdi_rows given = *rows;
    int64_t highest = -1;
    for (int64_t i = 0; i < count; i++) {
        int64_t at = list ? list[i] : i;
        if (at >= 0)
            rows->data = reach(&row, tdi_row_at(given, at, 0), gpu) - at * given.stride;
        highest = at > highest ? at : highest;
    }
    return highest;
}

static void run_bag_kernel(const kernel *which, tdi_bag_job job, int gpu)
{
    bool is_dot = job.op == TDI_BAG_DOT;
    size_t word = job.wide ? sizeof(tdi_quad) : sizeof(float);
    size_t row_bytes = (size_t)job.dim * sizeof(float);
    int64_t targets = is_dot ? job.entries : job.groups;
    if (row_bytes % word)
        fault("a kernel takes rows of %zu bytes in words of %zu", row_bytes, word);
#define REACH(list, count) (list) = reach_list(list, count, sizeof *(list), sizeof *(list), gpu)
    REACH(job.starts, job.groups + 1);
    REACH(job.sources, job.entries);
    REACH(job.targets, targets);
    REACH(job.scales, job.entries);
    REACH(job.numbers, job.entries);
    REACH(job.products, job.entries);
    REACH(job.rates, job.groups);
    int64_t highest = reach_rows(&job.source, job.sources, job.entries,
                                 (operand){word, row_bytes, false, NULL}, gpu);
    reach_rows(&job.target, job.targets, targets, (operand){word, row_bytes, !is_dot, NULL}, gpu);
    if (job.op == TDI_BAG_ADAGRAD)
        reach_rows(&job.state, job.targets, targets,
                   (operand){sizeof(float), sizeof(float), true, NULL}, gpu);
    job.sums = reach_list(job.sums, job.groups, row_bytes, word, gpu);
    job.winners =
        reach_list(job.winners, job.numbers ? highest + 1 : job.groups, row_bytes, word, gpu);
    for (uint64_t step = job.steps; step--;)
        bag_steps[which - modules[gpu]](&job, step);
}

void run_kernel(const kernel *which, const tdi_gpu_job *job, int gpu)
{
    if (!which->step) {
        tdi_bag_job unwrapped;
        memcpy(&unwrapped, job->dim, sizeof unwrapped);
        run_bag_kernel(which, unwrapped, gpu);
        return;
    }
    tdi_gpu_job whole = *job, one = *job;
    one.rank = 0;
    one.pairs = NULL;
    if (job->pairs && job->steps) {
        uint64_t last = job->steps - 1;
        for (int d = 0; d < job->rank; d++)
            last /= job->dim[d].size;
        operand pairs = {sizeof(int64_t), (last + 1) * 2 * sizeof(int64_t), false, NULL};
        whole.pairs = (const int64_t *)reach(&pairs, job->pairs, gpu);
    }
    operand sides[2] = {operand_of(which, job, 0), operand_of(which, job, 1)};
    /* Backwards, as threads run in no order. */
    for (uint64_t step = job->steps; step--;) {
        tdi_gpu_locate(&whole, step, one.data);
        for (int side = 0; side < 2; side++)
            if (sides[side].bytes)
                one.data[side] = reach(&sides[side], one.data[side], gpu);
        which->step(&one, 0);
    }
}
