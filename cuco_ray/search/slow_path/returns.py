"""What each operator has lately gained for its tokens."""

from collections import defaultdict

_FADING = 0.95  # with each reply: the first rewrite gains most, and says little about the tenth
_PRIOR_REPLIES = 4  # each operator starts with so many average ones
_MOST = 3.0


class Returns:
    def __init__(self) -> None:
        self._gains: dict[str, float] = defaultdict(float)
        self._tokens: dict[str, float] = defaultdict(float)
        self._replies = 0.0

    def add(self, operator: str, gain: float, tokens: int) -> None:
        for name in self._tokens:
            self._gains[name] *= _FADING
            self._tokens[name] *= _FADING
        self._replies = self._replies * _FADING + 1
        self._gains[operator] += gain
        self._tokens[operator] += max(tokens, 1)  # some servers count none

    def factor(self, operator: str) -> float:
        """For its weight: its gain a token over that of all operators. Bounded, so that none dies out."""
        gain, tokens = sum(self._gains.values()), sum(self._tokens.values())
        if not gain:
            return 1.0
        prior = _PRIOR_REPLIES / self._replies
        own = (self._gains.get(operator, 0) / gain + prior) / (self._tokens.get(operator, 0) / tokens + prior)
        return min(_MOST, max(1 / _MOST, own))
