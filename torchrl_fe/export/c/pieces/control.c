/* By their bits, since -ffast-math removes a comparison with NaN. */
static int are_finite(const real *numbers, int count)
{
    for (int i = 0; i < count; i++) {
        union {
            real number;
            BITS_TYPE bits;
        } both;
        both.number = numbers[i];
        if ((both.bits & EXPONENT_BITS) == EXPONENT_BITS)
            return 0;
    }
    return 1;
}

/* What does not apply to this controller is NULL, or 0. */
static int control(const real *state, real t, const unsigned char *allowed, const real *proposed, real *memory, real *action)
{
    real x[DIMENSION];
    real command[NUMBERS];
    int is_any_allowed = !TAKES_MASK;
    if (!state || !action || (TAKES_MASK && !allowed) || (STEPS_BACK > 0 && !memory))
        return STATUS(NULL_POINTER);
    if (!are_finite(state, OBSERVED) || (proposed && !are_finite(proposed, NUMBERS)))
        return STATUS(NOT_FINITE);
    if (HORIZON > 0 && (!are_finite(&t, 1) || t < 0 || t >= HORIZON))
        return STATUS(OUT_OF_TIME);
    for (int choice = 0; TAKES_MASK && choice < CHOICES; choice++)
        is_any_allowed |= allowed[choice];
    if (!is_any_allowed)
        return STATUS(NONE_ALLOWED);
    for (int i = 0; i < OBSERVED; i++)
        x[i] = state[i];
#if STEPS_BACK > 0
    if (!are_finite(memory, 1 + STEPS_BACK * STEP_WIDTH))
        return STATUS(NOT_FINITE);
    if (memory[0] <= 0)
        start_remembering(state, memory);
    recall(state, memory, x + OBSERVED);
#endif
    if (proposed)
        copy_row(proposed, 0, command);
    else
        decide(x, t, allowed, command);
    for (int number = 0; IS_ROUNDED && number < NUMBERS; number++)
        command[number] = MATH(rint)(command[number]);
#if HAS_FILTER
    if (proposed || FILTERS_ITSELF)
        make_safe(x, t, command);
#endif
#if STEPS_BACK > 0
    remember(x, command, memory);
#endif
    copy_row(command, 0, action);
    return STATUS(OK);
}
