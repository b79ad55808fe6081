"""The workers' side of `sampling.server`: they write the weights, test the server, and wait when it is lost."""
