"""What every layer needs: input checks, files, memory limits, progress, ranks and checkpoints."""
