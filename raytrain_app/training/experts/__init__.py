"""What training adds for a mixture of experts."""
