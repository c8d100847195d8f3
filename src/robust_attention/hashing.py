"""Names and seeds that are the same in every process and release."""

import hashlib
import json
from typing import Any


def digest(content: Any, length: int = 16) -> str:
    """A hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:length]


def derive_seed(*parts: int | str) -> int:
    """A 32-bit seed for one use. Hashed, because sums such as seed + step make runs share their draws."""
    return int(digest(parts, length=8), 16)
