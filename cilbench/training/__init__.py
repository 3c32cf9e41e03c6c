"""The strategy API, the recipes and the trainer. Only the `avalanche` subpackage imports Avalanche."""
