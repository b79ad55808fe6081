"""A run's folder: its record, identity, attempts and status, and which of its files raytrain owns."""
