/* Q on a mesh, with a column for each action. */
struct safe_set {
    const struct axis *axes;
    const unsigned char *is_open;
    const real *table;
    int choices;
    int32_t vertices, steps;
    real horizon, margin;
};

/* By interpolation that is exact for quadratics. A doubt is how much a sharp bend may be misread. */
static void read_safety(const struct safe_set *set, const real *x, real t, real *values, real *doubts)
{
    struct corners corners;
    find_simplex(set->axes, OBSERVED, x, &corners);
    if (set->steps > 0)
        spread_in_time(&corners, t / set->horizon, set->steps, set->vertices);
    for (int choice = 0; choice < set->choices; choice++) {
        const real *column = set->table + choice;
        real value = 0;
        real bends = 0;
        real losses = 0;
        real least = column[corners.place[0] * set->choices];
        real most = least;
        for (int corner = 0; corner < corners.count; corner++) {
            const real own = column[corners.place[corner] * set->choices];
            value += corners.weight[corner] * own;
            least = smaller(least, own);
            most = larger(most, own);
        }
        for (int i = 0; i < OBSERVED; i++) {
            const struct axis *axis = &set->axes[i];
            const real position = position_on(axis, x[i]);
            const int32_t last = axis->count - 1;
            const int wraps = axis->period > 0;
            real mean_slope = 0;
            for (int corner = 0; corner < corners.count && !axis->is_whole; corner++) {
                const int32_t place = corners.place[corner];
                const int32_t tick = place / axis->stride % axis->count;
                const int32_t up = tick < last ? 1 : wraps * -last;
                const int32_t down = tick > 0 ? -1 : wraps * last;
                const real above = column[(place + up * axis->stride) * set->choices];
                const real below = column[(place + down * axis->stride) * set->choices];
                const int is_inner = wraps || (up && down);
                const real second = is_inner ? above + below - 2 * column[place * set->choices] : 0;
                const real slope = corners.weight[corner] * (above - below) * (is_inner ? HALF : 1);
                value += HALF * slope * wrap(position - (real)tick, wraps ? (real)axis->count : 0);
                mean_slope += slope;
                bends += corners.weight[corner] * MATH(fabs)(second);
            }
            if (set->is_open[i]) { /* beyond the face it goes on falling, but never rises */
                const real cells = clamp((x[i] - axis->low) * axis->density_above, -1 / TINY, 1 / TINY);
                losses += smaller(mean_slope * (cells - clamp(cells, 0, (real)axis->cells)), 0);
            }
        }
        values[choice] = clamp(value, least, most) + losses;
        doubts[choice] = DOUBT * bends + larger(bends - JUMP * set->margin, 0);
    }
}
