"""What is in an event file. Each part is packed and unpacked in one place, with NumPy alone."""
