"""From `Rows` to `Transitions`: their order, where episodes end, and what follows each row."""
