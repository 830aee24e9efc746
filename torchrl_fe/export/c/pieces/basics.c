#ifdef __GNUC__
#define HELPER static inline __attribute__((unused))
#define RESTRICT __restrict__
#else
#define HELPER static inline
#define RESTRICT
#endif

/* Tables stay in flash, and are read through REAL or WHOLE. An AVR has instructions of its own for that. */
#ifdef __AVR__
#include <avr/pgmspace.h>
#if TABLE_BYTES > 65000
#error "An AVR reads only 64 KB of tables; export with max_bytes"
#endif
#if FLASHEND > 0xffff /* the tables of a whole program may then lie beyond what those instructions reach */
#define IS_IN_REACH(table) (__extension__ pgm_get_far_address(table) + sizeof(table) <= 0x10000)
#endif
#define FLASH PROGMEM
#define REAL(entry) from_flash(&(entry))
#define WHOLE(entry) ((int32_t)(sizeof(entry) == 1 ? pgm_read_byte(&(entry)) \
    : sizeof(entry) == 2 ? pgm_read_word(&(entry)) : pgm_read_dword(&(entry))))
#define NEAREST(x) (MATH(fabs, x) < (real)1e9 ? (real)lrint(x) : (x))
HELPER real from_flash(const real *entry)
{
    real copy;
    if (sizeof(real) == sizeof(float))
        return (real)pgm_read_float(entry);
    memcpy_P(&copy, entry, sizeof copy);
    return copy;
}
#else
#define FLASH
#define REAL(entry) (entry)
#define WHOLE(entry) ((int32_t)(entry))
#define NEAREST(x) MATH(rint, x)
#endif
#ifndef IS_IN_REACH
#define IS_IN_REACH(table) 1
#endif

HELPER real smaller(real a, real b) { return b < a ? b : a; }
HELPER real larger(real a, real b) { return b > a ? b : a; }
HELPER real clamp(real x, real low, real high) { return smaller(larger(x, low), high); }
HELPER int32_t smaller_whole(int32_t a, int32_t b) { return b < a ? b : a; }
HELPER int32_t larger_whole(int32_t a, int32_t b) { return b > a ? b : a; }
HELPER int32_t clamp_whole(int32_t x, int32_t low, int32_t high) { return smaller_whole(larger_whole(x, low), high); }

/* Towards 0. It is defined for every number. */
HELPER int32_t to_whole(real x) { return x < (real)2e9 ? (x > (real)-2e9 ? (int32_t)x : -2000000000) : 2000000000; }

/* By their bits, since -ffast-math removes a comparison with NaN. */
static int are_finite(const real *numbers, int count)
{
    for (int i = 0; i < count; i++) {
        BITS_TYPE bits;
        memcpy(&bits, &numbers[i], sizeof bits);
        if ((bits & EXPONENT_BITS) == EXPONENT_BITS)
            return 0;
    }
    return 1;
}

HELPER int is_any_set(const unsigned char *flags, int count)
{
    for (int i = 0; i < count; i++)
        if (flags[i])
            return 1;
    return 0;
}
