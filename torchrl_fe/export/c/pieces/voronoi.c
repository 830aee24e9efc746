#if IS_DISPLACED
/* The products of two features, of which the trend is a sum. */
static void find_products(const real *x, real *products)
{
    real features[FEATURES + 1];
    find_features(x, features);
    features[FEATURES] = 1;
    for (int i = 0; i <= FEATURES; i++) {
        const real *frame = trend_frame + 4 * i;
        features[i] = clamp(features[i], frame[0], frame[1]) * frame[2] + frame[3];
    }
    for (int i = 0; i <= FEATURES; i++)
        for (int j = i; j <= FEATURES; j++)
            *products++ = features[i] * features[j];
}

/* The state moves by the trend and by what that leaves over at its neighbours. Nodes around it give the value. */
static real backed_up(const real *x, const real *products, int choice, struct neighbours *near, const real *values)
{
    real mean[2 + DIMENSION] = {0}; /* the reward, the discount and the discounted move */
    real arrival[DIMENSION];
    real value;
    for (int n = 0; n < near->count; n++)
        for (int column = 0; column < 2 + DIMENSION; column++)
            mean[column] += near->length[n] * site_steps[near->point[n] * (2 + DIMENSION) + column];
    for (int i = 0; i < DIMENSION; i++) {
        real move = mean[2 + i] / larger(mean[1], TINY);
        for (int product = 0; product < PRODUCTS; product++)
            move += products[product] * trend[(choice * DIMENSION + i) * PRODUCTS + product];
        arrival[i] = x[i] + move;
    }
    search(&nodes, 0, arrival, near);
    value = -weigh(&nodes, near, near->length[0] <= 0);
    for (int n = 0; n < near->count; n++)
        value += near->length[n] * values[near->point[n]];
    return mean[0] + mean[1] * value;
}
#endif

/* Q is one backup from the state, less a constant that would only cost digits. */
static void decide(const real *x, real t, const unsigned char *allowed, real *command)
{
    const int32_t layer = LAYERS - 1 - (int32_t)clamp(t * STEPS_PER_TIME + HALF, 0, LAYERS - 1);
    const real *values = node_values + layer * VALUES_PER_LAYER;
    struct neighbours near[CHOICES];
    real means[CHOICES];
    real scores[CHOICES];
    unsigned char is_supported[CHOICES];
    real standard = VISITED;
    real best;
    int is_logged = 1;
    int has_option = 0;
#if IS_DISPLACED
    real products[PRODUCTS];
    find_products(x, products);
#endif
    for (int choice = 0; choice < CHOICES; choice++) {
        search(&sites, choice, x, &near[choice]);
        means[choice] = 0;
        for (int n = 0; n < near[choice].count; n++)
            means[choice] += near[choice].length[n] / (real)near[choice].count;
        is_logged &= near[choice].length[0] <= 0;
        if (near[choice].count == FULL_COUNT) /* a rare action must not set the standard */
            standard = smaller(standard, means[choice]);
    }
    for (int choice = 0; choice < CHOICES; choice++) {
        is_supported[choice] = !HAS_SUPPORT || means[choice] <= SUPPORT * standard || near[choice].length[0] <= 0;
        has_option |= is_supported[choice] && (!allowed || allowed[choice]);
    }
    for (int choice = 0; choice < CHOICES; choice++) {
        struct neighbours *own = &near[choice];
        scores[choice] = -weigh(&sites, own, is_logged);
        if (has_option && !is_supported[choice])
            continue;
#if IS_DISPLACED
        scores[choice] += backed_up(x, products, choice, own, values);
#else
        for (int n = 0; n < own->count; n++) {
            const real *step = site_steps + 2 * own->point[n];
            scores[choice] += own->length[n] * (step[0] + step[1] * values[successors[own->point[n]]]);
        }
#endif
    }
    /* Two means of the same numbers differ by rounding, and count as equal. */
    best = scores[best_of(scores, CHOICES, allowed, is_supported)];
    for (int choice = 0; choice < CHOICES; choice++)
        scores[choice] = smaller(scores[choice], best - EQUAL * MATH(fabs)(best));
    copy_row(listed, best_of(scores, CHOICES, allowed, is_supported), command);
}
