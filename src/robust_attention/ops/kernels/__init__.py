"""What all Triton kernels share: the choice of a backend, schedules, launching and tiles."""
