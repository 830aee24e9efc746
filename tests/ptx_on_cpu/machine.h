/* The GPU that a translated kernel runs on. Each thread is a coroutine, which yields where its warp must meet.
   The file that includes this defines REGISTERS before it, and `resume` after it. */

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef uint64_t Word;
typedef struct {
    int place; /* where it resumes */
    Word offer; /* what it shows the other lanes when it yields */
    Word r[REGISTERS];
} Thread;

enum { LANES = 32 };
enum { RETURNED, AT_WARP_MEETING, AT_BARRIER };
enum { NO_FAULT, OUT_OF_BOUNDS, MISALIGNED, DIVERGED };

static int resume(Thread *thread, int tid);

static Word *parameters, *bounds, offers[LANES];
static int tensor_count, program, fault;
static char shared[228 * 1024], nowhere[64];

static double as_f64(Word bits) { double x; memcpy(&x, &bits, 8); return x; }
static float as_f32(Word bits) { float x; memcpy(&x, &bits, 4); return x; }
static Word of_f64(double x) { Word bits; memcpy(&bits, &x, 8); return bits; }
static Word of_f32(float x) { uint32_t bits; memcpy(&bits, &x, 4); return bits; }

static char *global(Word address, int size) {
    for (int n = 0; n < tensor_count; n++) {
        if (address < bounds[2 * n] || address >= bounds[2 * n + 1] || size > bounds[2 * n + 1] - address) continue;
        if (address % size) fault = MISALIGNED;
        return (char *)address;
    }
    fault = OUT_OF_BOUNDS;
    return nowhere;
}

/* A GPU gives the nearest signed integer that fits, where C may give anything. */
static int64_t saturated(double x, int bits) {
    int64_t most = INT64_MAX >> (64 - bits);
    if (isnan(x)) return bits == 64 ? INT64_MIN : 0;
    if (x >= ldexp(1, bits - 1)) return most;
    return x <= -ldexp(1, bits - 1) ? -most - 1 : (int64_t)x;
}

static Word permuted(Word low, Word high, Word selectors) {
    Word bytes = low | high << 32, result = 0;
    for (int n = 0; n < 4; n++) {
        int selector = selectors >> 4 * n & 15;
        Word byte = bytes >> 8 * (selector & 7) & 255;
        if (selector & 8) byte = byte & 128 ? 255 : 0;
        result |= byte << 8 * n;
    }
    return result;
}

/* Runs a warp until it returns or reaches a barrier, and says which. */
static int run_warp(Thread *lanes, int first_tid) {
    for (;;) {
        int reason = resume(lanes, first_tid);
        for (int lane = 1; lane < LANES; lane++) {
            if (resume(lanes + lane, first_tid + lane) != reason || lanes[lane].place != lanes->place) fault = DIVERGED;
        }
        if (fault) return RETURNED;
        if (reason != AT_WARP_MEETING) return reason;
        for (int lane = 0; lane < LANES; lane++) offers[lane] = lanes[lane].offer;
    }
}

int launch(int programs, int warps, Word *words, Word *tensor_bounds, int tensors) {
    Thread *threads = malloc(sizeof(Thread) * LANES * warps);
    parameters = words;
    bounds = tensor_bounds;
    tensor_count = tensors;
    fault = NO_FAULT;
    for (program = 0; program < programs && !fault; program++) {
        /* Rubbish, so that reading what was never written shows in the results. */
        memset(threads, 0xAB, sizeof(Thread) * LANES * warps);
        memset(shared, 0xCD, sizeof shared);
        for (int tid = 0; tid < LANES * warps; tid++) threads[tid].place = 0;
        for (int is_running = 1; is_running && !fault;) {
            is_running = 0;
            for (int warp = 0; warp < warps; warp++) {
                Thread *lanes = threads + LANES * warp;
                if (lanes->place >= 0 && run_warp(lanes, LANES * warp) == AT_BARRIER) is_running = 1;
            }
        }
    }
    free(threads);
    return fault;
}
