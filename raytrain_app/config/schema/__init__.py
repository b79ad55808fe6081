"""The job file's keys and their types. docs/job-file.md says what each key does."""
