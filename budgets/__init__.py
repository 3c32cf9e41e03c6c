"""What things cost. Only `meter` and `snapshot` import torch."""
