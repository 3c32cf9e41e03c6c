"""Devices, MAC counts and CUDA graphs."""
