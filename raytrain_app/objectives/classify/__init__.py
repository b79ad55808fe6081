"""Classification with one class or several for each row, and regression."""
