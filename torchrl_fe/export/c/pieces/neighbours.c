/* Trees of boxes. A node holds the low and the high corners of FAN children, and a leaf LEAF points, axis by axis. */
struct forest {
    const real *boxes;
    const int32_t *children; /* of each node: the first, and how many */
    const real *points;
    const int32_t *rows; /* which break ties. A point that only fills its leaf has -1 */
    int levels;
    int wanted;
    int is_uniform;
    real softening;
    real cost_of_distance;
};

/* Nearest first. `length` is a separation during the search, then a distance, and then a weight. */
struct neighbours {
    int count;
    int32_t point[MOST_NEIGHBOURS];
    real length[MOST_NEIGHBOURS];
};

HELPER real joined(real separation, real gap)
{
    return NORM == 2 ? separation + gap * gap : NORM == 1 ? separation + gap : larger(separation, gap);
}

static void measure_boxes(const struct forest *forest, int32_t node, const real *query, real *restrict bounds)
{
    const real *restrict low = forest->boxes + node * 2 * DIMENSION * FAN;
    real sums[FAN] = {0};
    for (int i = 0; i < DIMENSION; i++, low += 2 * FAN) {
        const real x = query[i];
        for (int child = 0; child < FAN; child++) {
            real gap = larger(low[child] - x, x - low[FAN + child]);
#if WRAPS
            gap = smaller(gap, circles[i] - larger(x - low[child], low[FAN + child] - x));
#endif
            sums[child] = joined(sums[child], HALF * (gap + MATH(fabs)(gap)) * axis_weights[i]);
        }
    }
    for (int child = 0; child < FAN; child++)
        bounds[child] = sums[child];
    for (int child = forest->children[2 * node + 1]; child < FAN; child++)
        bounds[child] = VISITED;
}

/* Returns the separation beyond which nothing more is wanted. */
static real search_leaf(const struct forest *forest, int32_t leaf, const real *query, real worst, struct neighbours *near)
{
    const real *restrict points = forest->points + leaf * DIMENSION * LEAF;
    real separations[LEAF] = {0};
    for (int i = 0; i < DIMENSION; i++, points += LEAF) {
        const real x = query[i];
        for (int lane = 0; lane < LEAF; lane++) {
            real gap = MATH(fabs)(points[lane] - x);
#if WRAPS
            gap = smaller(gap, MATH(fabs)(circles[i] - gap));
#endif
            separations[lane] = joined(separations[lane], gap * axis_weights[i]);
        }
    }
    for (int lane = 0; lane < LEAF; lane++) {
        const real separation = separations[lane];
        const int32_t *rows = forest->rows;
        const int32_t point = leaf * LEAF + lane;
        int place = near->count;
        if (separation > worst || rows[point] < 0)
            continue;
        if (place < forest->wanted)
            near->count++;
        else if (separation < worst || rows[point] < rows[near->point[place - 1]])
            place--;
        else
            continue;
        for (; place > 0 && near->length[place - 1] >= separation; place--) {
            if (near->length[place - 1] <= separation && rows[near->point[place - 1]] < rows[point])
                break;
            near->length[place] = near->length[place - 1];
            near->point[place] = near->point[place - 1];
        }
        near->length[place] = separation;
        near->point[place] = point;
        worst = near->count == forest->wanted ? near->length[near->count - 1] : worst;
    }
    return worst;
}

/* Depth first, and the nearest child first. */
static void search(const struct forest *forest, int32_t root, const real *x, struct neighbours *near)
{
    real query[DIMENSION];
    real bounds[MOST_LEVELS][FAN];
    int32_t path[MOST_LEVELS];
    real worst = HALF * VISITED;
    int level = 0;
    for (int i = 0; i < DIMENSION; i++) /* so that no separation overflows */
        query[i] = clamp(wrap(x[i], axis_periods[i]), -farthest[i], farthest[i]);
    near->count = 0;
    path[0] = root;
    measure_boxes(forest, root, query, bounds[0]);
    while (level >= 0) {
        real least = bounds[level][0];
        int child = 0;
        int32_t next;
        for (int other = 1; other < FAN; other++) {
            child = bounds[level][other] < least ? other : child;
            least = smaller(bounds[level][other], least);
        }
        if (least > worst) {
            level--;
            continue;
        }
        bounds[level][child] = VISITED;
        next = forest->children[2 * path[level]] + child;
        if (level + 1 < forest->levels && level + 1 < MOST_LEVELS) {
            path[++level] = next;
            measure_boxes(forest, next, query, bounds[level]);
        } else {
            worst = search_leaf(forest, next, query, worst, near);
        }
    }
    for (int n = 0; NORM == 2 && n < near->count; n++)
        near->length[n] = MATH(sqrt)(near->length[n]);
}

/* Turns distances into weights, and returns what they cost. Exact matches may take all the weight. */
static real weigh(const struct forest *forest, struct neighbours *near, int is_logged)
{
    real total = 0;
    real distance = 0;
    for (int n = 0; n < near->count; n++) {
        const real length = near->length[n];
        near->length[n] = forest->is_uniform ? 1 : is_logged ? (real)(length <= 0) : 1 / (length + forest->softening);
        total += near->length[n];
        distance += near->length[n] * length;
    }
    for (int n = 0; n < near->count; n++)
        near->length[n] /= total;
    return distance / total * forest->cost_of_distance;
}
