"""`bench` times implementations side by side. `doctor` checks a machine, in part with the same cases."""
