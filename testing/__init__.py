"""For users' tests. `tidings.testing.fixtures` is a pytest plugin."""

from .driver import Driver

__all__ = ["Driver"]
