static void find_corners(const real *x, real t, struct corners *corners)
{
#if IS_REFINED
    real fraction[DIMENSION];
    int32_t move[DIMENSION];
    int32_t box = 0;
    for (int i = 0; i < DIMENSION; i++) {
        const real position = position_on(&mesh_axes[i], x[i]);
        const int32_t cell = cell_at(&mesh_axes[i], position);
        fraction[i] = position - (real)cell;
        move[i] = (int32_t)1 << i;
        box = box * mesh_axes[i].cells + cell;
    }
    while (first_children[box] >= 0) {
        box = first_children[box];
        for (int i = 0; i < DIMENSION; i++) {
            const int is_upper = fraction[i] >= HALF;
            box += is_upper * move[i];
            fraction[i] = 2 * fraction[i] - (real)is_upper;
        }
    }
    walk_simplex(box << DIMENSION, fraction, move, DIMENSION, corners);
    for (int corner = 0; corner <= DIMENSION; corner++)
        corners->place[corner] = box_corners[corners->place[corner]];
#else
    find_simplex(mesh_axes, DIMENSION, x, corners);
#endif
#if IS_STEPWISE
    {
        /* A layer holds for a whole step. */
        const int32_t done = (int32_t)clamp(t * STEPS_PER_TIME + CLOCK_SLACK, 0, STEPS > 0 ? STEPS - 1 : 0);
        for (int corner = 0; corner <= DIMENSION; corner++) {
            corners->place[corner] += (STEPS - done) * VERTICES;
            corners->weight[corner] = corners->weight[corner] > LEAST_WEIGHT ? corners->weight[corner] : 0;
        }
    }
#else
    if (STEPS > 0)
        spread_in_time(corners, t * STEPS_PER_TIME / (STEPS > 0 ? STEPS : 1), STEPS, VERTICES);
#endif
}

#if HAS_SCORES
/* Takes the best listed action among those that keep clear, and returns the most clearance that any keeps. */
static real take_listed(const struct corners *corners, const unsigned char *allowed, real *command)
{
    real scores[CHOICES];
    real most = 0;
    unsigned char is_clear[CHOICES] = {0};
#if IS_GUARDED
    interpolate(corners, clearances, CHOICES, scores);
    most = scores[best_of(scores, CHOICES, NULL, NULL)];
    for (int choice = 0; choice < CHOICES; choice++)
        is_clear[choice] = scores[choice] >= smaller(most, CLEARANCE_MARGIN);
#endif
    interpolate(corners, advantages, CHOICES, scores);
    copy_row(listed, best_of(scores, CHOICES, allowed, is_clear), command);
    return most;
}
#endif

#if HAS_RETREAT
/* The best command gives way to the safest as far as it must. Where corners disagree, a level is taken. */
static void steer(const struct corners *corners, real *command)
{
    real retreat[NUMBERS + 2];
    real best[NUMBERS];
    real share;
    int disagree = 0;
    interpolate(corners, commands, NUMBERS, best);
    for (int corner = 0; corner < corners->count; corner++)
        for (int number = 0; number < NUMBERS; number++) {
            const real offset = commands[corners->place[corner] * NUMBERS + number] - best[number];
            disagree |= corners->weight[corner] > 0 && MATH(fabs)(offset) > reaches[number];
        }
    if (disagree && take_listed(corners, NULL, command) >= TOUCHING)
        return;
    interpolate(corners, retreats, NUMBERS + 2, retreat);
    share = (CLEARANCE_MARGIN - retreat[NUMBERS + 1]) / larger(retreat[NUMBERS] - retreat[NUMBERS + 1], TINY);
    for (int number = 0; number < NUMBERS; number++) {
        const real mixed = best[number] + clamp(share, 0, 1) * (retreat[number] - best[number]);
        command[number] = clamp(mixed, limits[number], limits[NUMBERS + number]);
    }
}
#elif IS_CONTINUOUS
/* The mean of the commands at the corners, kept within reach of the nearest corner's. */
static void steer(struct corners *corners, real *command)
{
    real total = 0;
    int nearest;
    for (int corner = 0; corner < corners->count; corner++) {
#if HAS_ENDS
        corners->weight[corner] *= is_ended[corners->place[corner] % VERTICES] ? NO_SAY : 1;
#endif
        total += corners->weight[corner];
    }
    nearest = best_of(corners->weight, corners->count, NULL, NULL);
    for (int number = 0; number < NUMBERS; number++) {
        const real own = commands[corners->place[nearest] * NUMBERS + number];
        const real middle = HALF * (limits[number] + limits[NUMBERS + number]);
        real offset = 0;
        for (int corner = 0; corner < corners->count; corner++) {
            const real other = commands[corners->place[corner] * NUMBERS + number];
            offset += corners->weight[corner] * wrap(other - own, command_periods[number]);
        }
        offset = own + clamp(offset / total, -reaches[number], reaches[number]) - middle;
        offset = wrap(offset, command_periods[number]);
        command[number] = clamp(middle + offset, limits[number], limits[NUMBERS + number]);
    }
}
#endif

static void decide(const real *x, real t, const unsigned char *allowed, real *command)
{
    struct corners corners;
    find_corners(x, t, &corners);
#if IS_CONTINUOUS
    (void)allowed;
    steer(&corners, command);
#else
    take_listed(&corners, allowed, command);
#endif
}
