"""Cloning classes between the trained models of a zoo."""
