"""Controllers in C99. A file is the sizes and tables of one controller, then the `pieces` of code that read them."""
