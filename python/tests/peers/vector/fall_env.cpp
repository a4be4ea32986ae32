// A simulator in C++, which observes a static that g++ would share between two builds.
#include <chrono>
#include <fstream>
#include <stdexcept>
#include <tdict/env.h>
#include <thread>

#ifndef GRAVITY
#define GRAVITY 1
#endif

struct World {
    static inline float gravity = GRAVITY;
};

static void reset(tdict_env_block *block, int64_t begin, int64_t end)
{
    for (int64_t row = begin; row < end; row++)
        static_cast<float *>(block->observation[0])[row] = World::gravity;
}

static void step(tdict_env_block *block, int64_t begin, int64_t end)
{
    for (int64_t row = begin; row < end; row++)
        if (static_cast<const int64_t *>(block->action[0])[row])
            throw std::runtime_error("row " + std::to_string(row) + " has no engine");
}

static void save(tdict_env_block *block)
{
    if (*block->config) {
        std::this_thread::sleep_for(std::chrono::milliseconds(1300)); // longer than a pool's grace
        std::ofstream(block->config) << "saved";
    }
}

const tdict_env tdict_environment = [] {
    tdict_env env{};
    env.version = TDICT_ENV_VERSION;
    env.observation[0].dtype = TDICT_FLOAT32;
    env.action[0].dtype = TDICT_INT64;
    env.reset = tdict_env_catch<reset>;
    env.step = tdict_env_catch<step>;
    env.close = save;
    return env;
}();
