"""`raytrain sweep`: its trials, their names and their ranking. `launch/ray/sweep` trains them."""
