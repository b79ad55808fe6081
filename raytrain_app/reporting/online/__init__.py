"""What a user sees of an online run, whose loss stays near zero whatever it learns."""
