"""Several processes in one job: their environment, collectives and signals."""
