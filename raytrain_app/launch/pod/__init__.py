"""What runs inside a manifest's pods: each container's first process, and the report of how a command ended."""
