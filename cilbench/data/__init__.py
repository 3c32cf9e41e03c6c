"""Data sets and Avalanche scenarios. Only `scenario` imports Avalanche."""
