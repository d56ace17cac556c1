"""The TensorBoard tab, and the same picture as a self-contained page."""

from pathlib import Path

STATIC = Path(__file__).with_name("static")


def styles() -> str:
    """Every stylesheet of the front end, as one."""
    return "".join(path.read_text("utf-8") for path in sorted(STATIC.glob("*.css")))
