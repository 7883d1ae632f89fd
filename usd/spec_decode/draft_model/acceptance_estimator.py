"""An online logistic model of the probability that a draft candidate is the target's token.

A candidate scores `a * logprob + b * noise`, against a constant `c` for "none of these", and the
softmax of the scores gives the probabilities. So b / a is the weight of the target's Gumbel noise:
0 for a drafter that should stay greedy, and 1 for one that matches the target up to that noise.
"""

import numpy as np
import torch
from torch import Tensor

PRIOR_WEIGHTS = (1.2, 1.0, -2.0)
PRIOR_PRECISION = (12.0, 12.0, 1.5)
HESSIAN_DECAY = 0.995


def estimate_probs(weights: Tensor, logprobs: Tensor, noise: Tensor) -> Tensor:
    """Return [requests, beams, candidates] probabilities, under [requests, 3] `weights`."""
    a, b, c = weights.T[..., None, None]
    scores = a * logprobs + b * noise
    return torch.cat([scores, c.expand_as(scores[..., :1])], -1).softmax(-1)[..., :-1]


class AcceptanceEstimator:
    def __init__(self) -> None:
        self.weights, self._hessian = np.array(PRIOR_WEIGHTS), np.zeros((3, 3))

    def update(self, logprobs: np.ndarray, noise: np.ndarray, label: int | None) -> None:
        """Take a Newton step on one beam's candidates. `label` indexes the accepted one, if any."""
        features = np.zeros((len(noise) + 1, 3))
        features[:-1, 0], features[:-1, 1], features[-1, 2] = logprobs, noise, 1
        scores = features @ self.weights
        probs = np.exp(scores - scores.max())
        probs /= probs.sum()
        centered = features - probs @ features
        self._hessian = HESSIAN_DECAY * self._hessian + (centered.T * probs) @ centered
        precision = self._hessian + np.diag(PRIOR_PRECISION)
        self.weights += np.linalg.solve(precision, centered[-1 if label is None else label])
        self.weights[:2] = self.weights[:2].clip((0.2, 0.0), 4.0)
