"""The job file, the run folder and the errors."""
