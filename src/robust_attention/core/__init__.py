"""What every other package builds on: run folders, validation, plug-ins and the code's version."""
