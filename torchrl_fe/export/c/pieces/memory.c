/* The memory holds a 1, then the last observation and action, then those before them. */
#define STEP_WIDTH (OBSERVED + NUMBERS)

/* An episode is taken to follow a rest. */
static void start_remembering(const real *observation, real *memory)
{
    memory[0] = 1;
    for (int place = 0; place < STEPS_BACK * STEP_WIDTH; place++) {
        const int column = place % STEP_WIDTH;
        memory[1 + place] = column < OBSERVED ? observation[column] : resting_action[column - OBSERVED];
    }
}

/* The rest of the state: some of the earlier actions, and of the changes over earlier steps. */
static void recall(const real *observation, const real *memory, real *recalled)
{
    for (int i = 0; i < DIMENSION - OBSERVED; i++) {
        const int place = recalled_places[i];
        const int column = place % STEP_WIDTH;
        recalled[i] = memory[1 + place];
        if (column < OBSERVED) {
            const real later = place < STEP_WIDTH ? observation[column] : memory[1 + place - STEP_WIDTH];
            recalled[i] = wrap(later - recalled[i], observed_periods[column]);
        }
    }
}

static void remember(const real *observation, const real *command, real *memory)
{
    for (int place = STEPS_BACK * STEP_WIDTH; place > STEP_WIDTH; place--)
        memory[place] = memory[place - STEP_WIDTH];
    for (int i = 0; i < OBSERVED; i++)
        memory[1 + i] = observation[i];
    copy_row(command, 0, memory + 1 + OBSERVED);
}
