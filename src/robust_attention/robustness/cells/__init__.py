"""The kinds of cell: one for each kind of data."""
