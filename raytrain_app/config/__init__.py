"""The job file: its schema, how it is loaded and overridden, and the settings that it resolves to."""
