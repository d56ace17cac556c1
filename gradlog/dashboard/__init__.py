"""The TensorBoard tab, and the same picture as a self-contained page."""

from pathlib import Path

STATIC = Path(__file__).with_name("static")
