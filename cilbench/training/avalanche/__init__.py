"""Training with Avalanche plugins."""
