"""`robust-attention doctor`: checks that a machine can train, and finds its fastest kernels. It needs no data."""
