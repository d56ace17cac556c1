"""What happens in a training loop, and which step it belongs to. Knows no tensor or framework."""
