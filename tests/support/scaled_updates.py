"""Plain SGD under a GradScaler, with the true gradient of each update."""

import torch

from tests.support.models import (
    implied_gradients,
    loss_of,
    sgd,
    weights_of,
)


def scaled_updates(net, count):
    optimizer, scaler, truths = sgd(net), torch.amp.GradScaler("cpu"), []
    for _ in range(count):
        before = weights_of(net)
        optimizer.zero_grad()
        scaler.scale(loss_of(net)).backward()
        scaler.step(optimizer)
        scaler.update()
        truths.append(implied_gradients(before, weights_of(net)))
    return truths
