"""A job's config."""

from typing import Any

Config = dict[str, Any]
