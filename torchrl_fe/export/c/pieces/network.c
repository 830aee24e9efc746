/* Each layer has a row of weights for each input, and then its biases. A ReLU comes between two layers. */
static void decide(const real *x, real t, const unsigned char *allowed, real *command)
{
    real inputs[WIDEST] = {0};
    real outputs[WIDEST] = {0};
    const real *row = network_weights;
    (void)t;
    find_features(x, inputs);
    for (int i = 0; i < FEATURES; i++)
        inputs[i] = inputs[i] * network_frame[i] + network_frame[FEATURES + i];
#if IS_QUADRATIC
    for (int i = 0; i < FEATURES * FEATURES; i++)
        inputs[FEATURES + i] = inputs[i / FEATURES] * inputs[i % FEATURES];
#endif
    for (int layer = 0; layer < LAYERS; layer++) {
        const int width = layer_widths[layer + 1];
        for (int j = 0; j < width; j++)
            outputs[j] = row[layer_widths[layer] * width + j];
        for (int i = 0; i < layer_widths[layer]; i++, row += width)
            for (int j = 0; j < width; j++)
                outputs[j] += inputs[i] * row[j];
        row += width;
        for (int j = 0; j < width; j++)
            inputs[j] = larger(outputs[j], 0);
    }
#if GIVES_NUMBERS
    for (int number = 0; number < NUMBERS; number++)
        command[number] = clamp(outputs[number], limits[number], limits[NUMBERS + number]);
#endif
#if IS_CONTINUOUS
    (void)allowed;
#else
#if GIVES_NUMBERS
    for (int choice = 0; choice < CHOICES; choice++) {
        outputs[choice] = 0;
        for (int number = 0; number < NUMBERS; number++) {
            const real width = larger(limits[NUMBERS + number] - limits[number], TINY);
            const real gap = (command[number] - listed[choice * NUMBERS + number]) / width;
            outputs[choice] -= gap * gap;
        }
    }
#endif
    copy_row(listed, best_of(outputs, CHOICES, allowed, NULL), command);
#endif
}
