#ifdef __GNUC__
#define HELPER static inline __attribute__((unused))
#else
#define HELPER static inline
#endif

#define HALF ((real)0.5)

/* NaN gives `low`, so the result can always become an index. */
HELPER real clamp(real x, real low, real high)
{
    return x > low ? (x < high ? x : high) : low;
}

HELPER real larger(real a, real b)
{
    return a > b ? a : b;
}

HELPER real smaller(real a, real b)
{
    return a < b ? a : b;
}

/* Into half a period on either side of 0. A period of 0 stands for none. */
HELPER real wrap(real x, real period)
{
    return period > 0 ? x - period * MATH(floor)(x / period + HALF) : x;
}

/* The first best choice. A rule that would leave none of the allowed ones gives way. Either mask may be NULL. */
HELPER int best_of(const real *scores, int count, const unsigned char *allowed, const unsigned char *by_rule)
{
    int best = -1;
    for (int choice = 0; choice < count; choice++) {
        if (allowed && !allowed[choice])
            continue;
        if (best >= 0 && by_rule && by_rule[choice] != by_rule[best])
            best = by_rule[choice] ? choice : best;
        else if (best < 0 || scores[choice] > scores[best])
            best = choice;
    }
    return best < 0 ? 0 : best;
}

HELPER void copy_row(const real *rows, int row, real *command)
{
    for (int number = 0; number < NUMBERS; number++)
        command[number] = rows[row * NUMBERS + number];
}
