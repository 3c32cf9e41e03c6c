"""Conditional networks (Ioannou et al., 2016): a router decides which routes an image takes."""
