"""The model on one process without unicomm, and on several with its layers."""

from __future__ import annotations

from typing import Any

import model
import numpy as np

import unicomm as uc
from frameworks import Framework

RATE, MAX_NORM = 0.5, 1.0


class Dense:
    def __init__(self, fw: Framework) -> None:
        self.fw, self.model = fw, model.build(fw)
        self.optimizer = fw.optimizer([*self.model.parameters()], RATE)

    def step(self, tokens: Any, targets: Any) -> tuple[float, float]:
        """Trains on a batch. Returns the loss and the gradient's norm."""
        fw = self.fw
        logits = self.model(fw.tensor(tokens)).flatten(0, 1)
        loss = fw.nn.functional.cross_entropy(logits, fw.tensor(targets.flatten()))
        loss.backward()
        norm = fw.nn.utils.clip_grad_norm_([*self.model.parameters()], MAX_NORM)
        fw.step(self.optimizer)
        return loss.item(), norm.item()


class Parallel:
    """TP = 2 x EP = W / 2.

    A TP pair divides the heads and the vocabulary, and between layers the sequence. The ranks of an
    EP group divide the experts and the batch.
    """

    def __init__(self, fw: Framework, world: uc.Group) -> None:
        tp, ep = world.split(color=world.rank // 2), world.split(color=world.rank % 2)
        assert tp is not None
        assert ep is not None
        self.fw, self.tp, self.ep, self.model = fw, tp, ep, model.build(fw)

        layers, net, in_pair = fw.layers, self.model, {"sequence_parallel": True, "group": tp}
        net.embedding = layers.VocabParallelEmbedding.from_dense(net.embedding, **in_pair)
        for block in net.blocks:
            block.qkv = layers.ColumnParallelLinear.from_dense(block.qkv, **in_pair)
            block.out = layers.RowParallelLinear.from_dense(block.out, **in_pair)
            block.moe = layers.ExpertParallelMoE.from_dense(block.moe, group=ep)
        net.head = layers.ColumnParallelLinear.from_dense(net.head, **in_pair)
        self.optimizer = fw.optimizer([*net.parameters()], RATE)

    def step(self, tokens: Any, targets: Any) -> tuple[float, float]:
        fw, ep, count = self.fw, self.ep, targets.size
        tokens, targets = (fw.tensor(np.split(t, ep.size, 1)[ep.rank]) for t in (tokens, targets))
        losses = fw.layers.vocab_parallel_cross_entropy(self.model(tokens), targets, group=self.tp)
        share = losses.sum() / count
        share.backward()
        self._sum_over_replicas()
        norm = fw.layers.clip_grad_norm_(self.model, MAX_NORM)
        fw.step(self.optimizer)
        return uc.all_reduce(share.detach(), group=ep).item(), norm.item()

    def _sum_over_replicas(self) -> None:
        """A layer leaves nothing to sum in its own group. The other group holds its copies."""
        for name, weight in self.model.named_parameters():
            if ".moe." in name:  # a pair may mix frameworks, whose layouts differ
                gradient, replicas = self.fw.outputs_first(weight.grad), self.tp
            else:
                gradient, replicas = weight.grad, self.ep
            uc.all_reduce(gradient, out=gradient, group=replicas)
