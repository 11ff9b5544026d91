"""The box classifier: logistic regression on pooled features, which needs only a few examples of each class."""

import torch
from torch import Tensor, nn
from torch.nn import functional

L2_PENALTY = 0.05
CLASS_BALANCE_EXPONENT = 0.75  # 1 would give every class the same total weight
INPUT_NORM = 10
MAX_ITERATIONS = 30
UNSEEN_CLASS_LOGIT = -1e4


class BoxClassifier(nn.Module):
    """The names of its layers and buffers are keys in saved models."""

    centre: Tensor
    """The mean training embedding, shape (channels,)."""
    seen: Tensor
    """Whether each class had a training box, shape (classes,)."""

    def __init__(self, channel_count: int, class_count: int) -> None:
        super().__init__()
        self.linear = nn.Linear(channel_count, class_count)
        self.register_buffer("centre", torch.zeros(channel_count))
        self.register_buffer("seen", torch.zeros(class_count, dtype=torch.bool))

    def forward(self, embeddings: Tensor) -> Tensor:
        """Return class logits, shape (boxes, classes), for embeddings of shape (boxes, channels)."""
        return self._compute_logits(self._normalize_embeddings(embeddings))

    def fit(self, embeddings: Tensor, classes: Tensor) -> None:
        """Train from scratch with L-BFGS. `classes` holds the class index of each embedding, shape (boxes,)."""
        box_counts = classes.bincount(minlength=len(self.seen))
        self.seen.copy_(box_counts > 0)
        self.centre.copy_(embeddings.mean(0))
        inputs = self._normalize_embeddings(embeddings)
        class_weights = (box_counts + 1.0) ** -CLASS_BALANCE_EXPONENT
        for parameter in self.parameters():
            nn.init.zeros_(parameter)
        optimizer = torch.optim.LBFGS(self.parameters(), max_iter=MAX_ITERATIONS, line_search_fn="strong_wolfe")

        def compute_loss_and_gradients() -> Tensor:
            optimizer.zero_grad()
            penalty = L2_PENALTY * self.linear.weight.square().sum()
            loss = functional.cross_entropy(self._compute_logits(inputs), classes, class_weights) + penalty
            loss.backward()
            return loss.detach()

        optimizer.step(compute_loss_and_gradients)
        optimizer.zero_grad()

    def _normalize_embeddings(self, embeddings: Tensor) -> Tensor:
        return functional.normalize(embeddings - self.centre, dim=-1) * INPUT_NORM

    def _compute_logits(self, inputs: Tensor) -> Tensor:
        return self.linear(inputs).masked_fill(~self.seen, UNSEEN_CLASS_LOGIT)
