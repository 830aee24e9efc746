static void decide(const real *x, real t, const unsigned char *allowed, real *command)
{
    real values[CHOICES];
    real doubts[CHOICES];
    read_safety(&own_set, x, t, values, doubts);
    copy_row(listed, best_of(values, CHOICES, allowed, NULL), command);
}
