"""Limits far above any real use. Past them, a typing mistake would take hours or all of the memory."""

from robust_attention.errors import UserError

ITERATIONS = 1000  # of RPC
TOKENS = 65_536  # in one sequence
SWEEP_JOBS = 10_000
NESTING = 20  # of a config file or an override
CONFIG_VALUES = 100_000  # in one YAML file, with its aliases written out
CONFIG_BYTES = 2**20
WORD_CHARACTERS = 2**20


def require_at_most(what: str, value: int, limit: int, fix: str) -> None:
    if value > limit:
        raise UserError(f"{what} is {value:,}, and the limit is {limit:,}; {fix}.")
