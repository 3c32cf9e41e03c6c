"""DeeCap's four fusions (Fei et al., 2022). Each maps states, (N, states, width), to one, (N, width)."""

from typing import Literal

from torch import Tensor, nn

FusionName = Literal["average", "concatenation", "attention", "sequential"]


class Average(nn.Module):
    """The mean of the states."""

    def forward(self, states: Tensor) -> Tensor:
        return states.mean(1)


class Attention(nn.Module):
    """A mean of states of `width` features, weighted by the softmax of a learned score."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.relevance = nn.Linear(width, 1, bias=False)

    def forward(self, states: Tensor) -> Tensor:
        return (self.relevance(states).softmax(1) * states).sum(1)


class Recurrent(nn.Module):
    """The last hidden state of a recurrent layer of `width` features that reads the states in order."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.read, self.carry = nn.Linear(width, width), nn.Linear(width, width, bias=False)

    def forward(self, states: Tensor) -> Tensor:
        first, *later = self.read(states).unbind(1)
        hidden = first.tanh()
        for state in later:
            hidden = (state + self.carry(hidden)).tanh()
        return hidden


def make_fusion(name: FusionName, count: int, width: int) -> nn.Module:
    """Return the fusion called `name` for `count` states of `width` features."""
    if name == "concatenation":
        return nn.Sequential(nn.Flatten(), nn.Linear(count * width, width))
    return Average() if name == "average" else Attention(width) if name == "attention" else Recurrent(width)
