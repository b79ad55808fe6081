"""What a model remembers while it generates: keys and values in blocks, and the states of its mixers."""
