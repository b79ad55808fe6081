"""The forward pass through the backbone and the head, and the chunked losses."""
