"""Sets of the logger's options that several test files use."""

EVERYTHING = {"weights": True, "updates": True, "activations": True, "guard": True}
