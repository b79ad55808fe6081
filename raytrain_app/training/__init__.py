"""What the workers do: the loop, evaluation and export."""
