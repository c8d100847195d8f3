"""Tables and plots that compare runs. It imports no torch."""
