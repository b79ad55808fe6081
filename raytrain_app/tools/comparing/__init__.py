"""The parts of `raytrain evaluate` that set a run beside its base, on eval data and on lm-evaluation-harness tasks."""
