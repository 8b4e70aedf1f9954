"""Mooncake's Python API, on Polyrail."""

import _polyrail_drop_ins  # noqa: F401
