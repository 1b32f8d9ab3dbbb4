"""An inference server that plans every byte before it starts."""

__version__ = "0.1.0"
