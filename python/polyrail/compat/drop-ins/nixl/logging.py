"""NIXL's way to get a logger."""

import logging


def get_logger(name: str) -> logging.Logger:
    return logging.getLogger("nixl").getChild(name.lstrip("_"))
