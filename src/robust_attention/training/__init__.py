"""Training on Lightning: one module for each task, and what every task shares."""
