"""Each module here has `emit`, which turns the segments of a program into functions that launch them."""
