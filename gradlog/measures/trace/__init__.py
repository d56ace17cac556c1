"""What is seen of every update: its norms before clipping, and what follows from them."""
