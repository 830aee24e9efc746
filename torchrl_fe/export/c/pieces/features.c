/* The plain axes, then the sines of those that wrap, then their cosines. */
static void find_features(const real *x, real *features)
{
    const int angles = FEATURES - DIMENSION;
    int plain = 0;
    int sine = DIMENSION - angles;
    for (int i = 0; i < DIMENSION; i++) {
        if (angles > 0 && feature_periods[i] > 0) {
            const real angle = wrap(x[i], feature_periods[i]) * (TURN / feature_periods[i]);
            features[sine] = MATH(sin)(angle);
            features[sine++ + angles] = MATH(cos)(angle);
        } else {
            features[plain++] = x[i];
        }
    }
}
