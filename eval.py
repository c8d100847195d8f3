"""The same as `robust-attention eval`."""

from robust_attention.cli import main

if __name__ == "__main__":
    main("eval")
