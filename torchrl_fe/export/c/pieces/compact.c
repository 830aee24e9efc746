static unsigned entry(int32_t vertex, int field)
{
    const uint32_t bit = ((uint32_t)vertex * FIELDS + (uint32_t)field) * BITS;
    return (unsigned)(((uint32_t)entries[bit / 16] >> bit % 16) & (((uint32_t)1 << BITS) - 1));
}

/* The time, if it matters, is the table's last axis. */
static void decide(const real *x, real t, const unsigned char *allowed, real *command)
{
    real point[DIMENSION + 1];
    struct corners corners;
    for (int i = 0; i < DIMENSION; i++)
        point[i] = x[i];
    point[DIMENSION] = t;
#if IS_INTERPOLATED
    find_simplex(table_axes, TABLE_AXES, point, &corners);
#else
    corners.count = 1;
    corners.place[0] = 0;
    corners.weight[0] = 1;
    for (int i = 0; i < TABLE_AXES; i++) {
        const struct axis *axis = &table_axes[i];
        corners.place[0] += (int32_t)(position_on(axis, point[i]) + HALF) % axis->count * axis->stride;
    }
#endif
#if IS_CONTINUOUS
    (void)allowed;
    for (int number = 0; number < NUMBERS; number++) {
        const real low = limits[number];
        const real high = limits[NUMBERS + number];
        real share = 0;
        for (int corner = 0; corner < corners.count; corner++)
            share += corners.weight[corner] * (real)entry(corners.place[corner], number) / 65535;
        command[number] = clamp(low + share * (high - low), low, high);
    }
#elif TAKES_MASK
    {
        real ranks[CHOICES];
        for (int choice = 0; choice < CHOICES; choice++)
            ranks[choice] = (real)entry(corners.place[0], choice);
        copy_row(listed, best_of(ranks, CHOICES, allowed, NULL), command);
    }
#else
    (void)allowed;
    copy_row(listed, (int)entry(corners.place[0], 0), command);
#endif
}
