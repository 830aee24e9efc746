/* Trees of boxes. A node holds the low and the high corners of FAN children, and a leaf LEAF points, axis by axis. */
struct forest {
    const real *boxes;
    const int32_t *children; /* of each node: the first, and how many */
    const real *points;
    const ROW_TYPE *rows; /* counted from 1. A point that only fills its leaf has 0 */
    int levels;
};

HELPER real joined(real separation, real gap)
{
    return NORM == 2 ? separation + gap * gap : NORM == 1 ? separation + gap : larger(separation, gap);
}

static void measure_boxes(const struct forest *forest, int32_t node, const real *query, real *RESTRICT bounds)
{
    const real *RESTRICT low = forest->boxes + node * 2 * AXES * FAN;
    real sums[FAN] = {0};
    for (int i = 0; i < AXES; i++, low += 2 * FAN) {
        const real x = query[i];
        for (int child = 0; child < FAN; child++) {
            const real below = REAL(low[child]) - x;
            const real above = x - REAL(low[FAN + child]);
            real gap = larger(below, above);
#if WRAPS
            gap = smaller(gap, REAL(AXIS_PERIODS[i]) + smaller(below, above));
#endif
            sums[child] = joined(sums[child], (gap + MATH(fabs, gap)) / 2 * REAL(AXIS_WEIGHTS[i]));
        }
    }
    for (int child = 0; child < FAN; child++)
        bounds[child] = sums[child];
    for (int32_t child = WHOLE(forest->children[2 * node + 1]); child < FAN; child++)
        bounds[child] = ENDLESS;
}

/* Puts each point of a leaf in its place among the nearest. Of two as near, the lower row comes first. */
static void search_leaf(const struct forest *forest, int32_t leaf, const real *query, int wanted, int32_t *rows, real *nearest)
{
    const real *RESTRICT points = forest->points + leaf * AXES * LEAF;
    real separations[LEAF] = {0};
    for (int i = 0; i < AXES; i++, points += LEAF) {
        const real x = query[i];
        for (int lane = 0; lane < LEAF; lane++) {
            real gap = MATH(fabs, REAL(points[lane]) - x);
#if WRAPS
            gap = smaller(gap, MATH(fabs, REAL(AXIS_PERIODS[i]) - gap));
#endif
            separations[lane] = joined(separations[lane], gap * REAL(AXIS_WEIGHTS[i]));
        }
    }
    for (int lane = 0; lane < LEAF; lane++) {
        const real separation = separations[lane];
        int place = wanted;
        int32_t row;
        if (separation > nearest[wanted - 1])
            continue;
        row = WHOLE(forest->rows[leaf * LEAF + lane]) - 1;
        for (; row >= 0 && place > 0 && nearest[place - 1] >= separation; place--) {
            if (nearest[place - 1] <= separation && rows[place - 1] < row)
                break;
            if (place < wanted) {
                nearest[place] = nearest[place - 1];
                rows[place] = rows[place - 1];
            }
        }
        if (place < wanted) {
            nearest[place] = separation;
            rows[place] = row;
        }
    }
}

/* Depth first, and the nearest child first. Where a tree has too few points, the row is -1. */
static void search(const struct forest *forest, int32_t root, const real *query, int wanted, int32_t *rows, real *nearest)
{
    real bounds[MOST_LEVELS][FAN];
    int32_t path[MOST_LEVELS];
    int level = 0;
    for (int place = 0; place < wanted; place++) {
        rows[place] = -1;
        nearest[place] = ENDLESS;
    }
    path[0] = root;
    measure_boxes(forest, root, query, bounds[0]);
    while (level >= 0) {
        real least = ENDLESS;
        int child = -1;
        int32_t next;
        for (int other = 0; other < FAN; other++) {
            child = bounds[level][other] < least ? other : child;
            least = smaller(least, bounds[level][other]);
        }
        if (child < 0 || least > nearest[wanted - 1]) {
            level--;
            continue;
        }
        bounds[level][child] = ENDLESS;
        next = WHOLE(forest->children[2 * path[level]]) + child;
        if (level + 1 < forest->levels && level + 1 < MOST_LEVELS) {
            path[++level] = next;
            measure_boxes(forest, next, query, bounds[level]);
        } else {
            search_leaf(forest, next, query, wanted, rows, nearest);
        }
    }
}
