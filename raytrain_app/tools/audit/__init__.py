"""`raytrain audit`: each training row's loss, and its copies, conflicts and leaks."""
