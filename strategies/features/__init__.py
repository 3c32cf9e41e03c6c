"""Code that the strategies on frozen features share."""
