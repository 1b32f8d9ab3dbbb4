"""Options, and every way of giving them."""

from brim.config.resolve import options_from_keywords

__all__ = ["options_from_keywords"]
