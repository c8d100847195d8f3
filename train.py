"""The same as `robust-attention train`."""

from robust_attention.cli import main

if __name__ == "__main__":
    main("train")
