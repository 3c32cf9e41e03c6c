"""Early exits, as an option of any strategy with a replay buffer."""
