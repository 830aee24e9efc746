/* One axis of a mesh. Cells are even on either side of the anchor, which counts from `low`. */
struct axis {
    real low, period, anchor, cells_to_anchor, density_below, density_above;
    int32_t cells, count, stride, is_whole;
};

/* What a state leans on. A place is layer * vertices + vertex. */
struct corners {
    int count;
    int32_t place[2 * (MOST_AXES + 1)];
    real weight[2 * (MOST_AXES + 1)];
};

/* In cells from the low face, for the nearest state in the box. */
HELPER real position_on(const struct axis *axis, real x)
{
    x = (axis->is_whole ? MATH(rint)(x) : x) - axis->low;
    if (axis->period > 0)
        x -= axis->period * MATH(floor)(x / axis->period);
    x -= axis->anchor;
    x *= x < 0 ? axis->density_below : axis->density_above;
    return clamp(axis->cells_to_anchor + x, 0, (real)axis->cells);
}

HELPER int32_t cell_at(const struct axis *axis, real position)
{
    const int32_t cell = (int32_t)position;
    return cell < axis->cells ? cell : axis->cells - 1;
}

/* The Kuhn simplex takes the axes in order of falling fraction. Each adds its move to the corner before. */
HELPER void walk_simplex(int32_t first, real *fraction, int32_t *move, int count, struct corners *corners)
{
    real above = 1;
    for (int corner = 0; corner < count; corner++) {
        int next = 0;
        for (int axis = 1; axis < count; axis++)
            next = fraction[axis] > fraction[next] ? axis : next;
        corners->place[corner] = first;
        corners->weight[corner] = above - fraction[next];
        first += move[next];
        above = fraction[next];
        fraction[next] = -1;
    }
    corners->place[count] = first;
    corners->weight[count] = above;
    corners->count = count + 1;
}

HELPER void find_simplex(const struct axis *axes, int count, const real *x, struct corners *corners)
{
    real fraction[MOST_AXES] = {0};
    int32_t move[MOST_AXES] = {0};
    int32_t first = 0;
    for (int i = 0; i < count; i++) {
        const real position = position_on(&axes[i], x[i]);
        const int32_t cell = cell_at(&axes[i], position);
        fraction[i] = position - (real)cell;
        first += cell * axes[i].stride;
        move[i] = axes[i].stride * (cell + 1 == axes[i].count ? -cell : 1);
    }
    walk_simplex(first, fraction, move, count, corners);
}

/* Onto the two layers around a time. Layer s has s steps to go. */
HELPER void spread_in_time(struct corners *corners, real share_gone, int32_t steps, int32_t vertices)
{
    const real to_go = clamp((real)steps * (1 - share_gone), 0, (real)steps);
    const int32_t layer = (int32_t)to_go < steps ? (int32_t)to_go : steps - 1;
    const int count = corners->count;
    for (int corner = 0; corner < count; corner++) {
        corners->place[corner] += layer * vertices;
        corners->place[count + corner] = corners->place[corner] + vertices;
        corners->weight[count + corner] = corners->weight[corner] * (to_go - (real)layer);
        corners->weight[corner] -= corners->weight[count + corner];
    }
    corners->count = 2 * count;
}

HELPER void interpolate(const struct corners *corners, const real *table, int columns, real *mean)
{
    for (int column = 0; column < columns; column++) {
        real sum = 0;
        for (int corner = 0; corner < corners->count; corner++)
            sum += corners->weight[corner] * table[corners->place[corner] * columns + column];
        mean[column] = sum;
    }
}
