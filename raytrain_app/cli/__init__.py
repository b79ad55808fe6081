"""The `raytrain` command line. A command's docstring is its help, and `\\b` there keeps the examples unwrapped."""
