"""Times rivals side by side, after checking that they agree."""
