"""Makes a model read packs of examples: collators, span attention, true positions and token mixers."""
