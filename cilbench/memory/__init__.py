"""Replay buffers and exemplar selection."""
