"""Backbones, heads, and the network that strategies grow."""
