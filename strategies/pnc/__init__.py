"""Partial Network Cloning (Ye, Liu and Wang, 2023)."""
