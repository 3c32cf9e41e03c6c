"""Code that the strategies that tune a pretrained transformer share."""
