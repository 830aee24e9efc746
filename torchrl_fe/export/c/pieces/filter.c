/* Of a - b and c - d, in the widths of the actions' range. */
static real dot(const real *a, const real *b, const real *c, const real *d)
{
    real sum = 0;
    for (int n = 0; n < NUMBERS; n++)
        sum += (a[n] - b[n]) / filter_widths[n] * ((c[n] - d[n]) / filter_widths[n]);
    return sum;
}

/* In the box round the list, and no further out than some listed action. */
static void bring_within_range(real *command)
{
    const real *centre = filter_limits + 2 * NUMBERS;
    real reach = 0;
    real size;
    for (int number = 0; number < NUMBERS; number++)
        command[number] = clamp(command[number], filter_limits[number], filter_limits[NUMBERS + number]);
    size = dot(command, centre, command, centre);
    for (int choice = 0; choice < FILTER_CHOICES; choice++)
        reach = larger(reach, dot(command, centre, filter_listed + choice * NUMBERS, centre));
    for (int number = 0; reach < ROUND_ENOUGH * size - SAME_ACTION && number < NUMBERS; number++)
        command[number] = centre[number] + (command[number] - centre[number]) * reach / size;
}

/* A command is safe if the nearest listed one is, and the next ones on its side of that. */
static void make_safe(const real *x, real t, real *command)
{
    real values[FILTER_CHOICES];
    real doubts[FILTER_CHOICES];
    real closeness[FILTER_CHOICES];
    const real *nearest;
    int is_unsafe = 0;
    read_safety(&FILTER_SET, x, t, values, doubts);
    bring_within_range(command);
    for (int choice = 0; choice < FILTER_CHOICES; choice++) {
        const real *other = filter_listed + choice * NUMBERS;
        closeness[choice] = -MATH(sqrt)(dot(command, other, command, other));
    }
    nearest = filter_listed + NUMBERS * best_of(closeness, FILTER_CHOICES, NULL, NULL);
    for (int choice = 0; choice < FILTER_CHOICES; choice++) {
        const real *other = filter_listed + choice * NUMBERS;
        const int is_next = -closeness[choice] < SPACING && dot(other, nearest, command, nearest) > SAME_ACTION;
        is_unsafe |= (other == nearest || is_next) && values[choice] - doubts[choice] < FILTER_SET.margin;
    }
    if (is_unsafe)
        copy_row(filter_listed, best_of(values, FILTER_CHOICES, NULL, NULL), command);
}
