"""Everything that lets a run of an earlier release open and continue as it began."""
