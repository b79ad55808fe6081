"""What `raytrain manifest` finds out about a job and its objects before anything is applied."""
