"""Gradient descent on any loss function that samples its own batch."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from gender_torch.training.context import RunContext
from gender_torch.training.stage import StageModule

STEPS_PER_EPOCH = 100
WARMUP_FRACTION = 0.03  # of the steps


class GradientDescentStage(StageModule):
    """Runs `step_count` steps. Each learning rate rises linearly to its optimizer's value, then falls to zero.

    Args:
        model: The module whose state is checkpointed.
        compute_loss: Returns the scalar loss of a new batch, using no randomness other than `generator`.
        generator: Reseeded at each step, so that a resumed run samples the same batches.
        optimizers: Own the parameters to update. Gradients are averaged over ranks.
        after_step: Called after each update.
    """

    def __init__(
        self,
        model: nn.Module,
        compute_loss: Callable[[], Tensor],
        generator: torch.Generator,
        optimizers: Sequence[torch.optim.Optimizer],
        step_count: int,
        context: RunContext,
        stage: str,
        after_step: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__(context, stage, -(-step_count // STEPS_PER_EPOCH), step_count, "step")
        self.model, self.compute_loss, self.generator, self.after_step = model, compute_loss, generator, after_step
        self.stage_optimizers = list(optimizers)
        self.peak_rates = [[group["lr"] for group in optimizer.param_groups] for optimizer in optimizers]

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        return self.stage_optimizers

    def run_epoch(self, epoch: int) -> None:
        ranks, losses, step_count = self.context.group, [], self.step_count
        parameter_groups = [group for optimizer in self.stage_optimizers for group in optimizer.param_groups]
        weights = [weight for group in parameter_groups for weight in group["params"]]
        steps = range(epoch * STEPS_PER_EPOCH, min((epoch + 1) * STEPS_PER_EPOCH, step_count))
        for step in steps:
            self.generator.manual_seed(hash((self.context.seed, step, ranks.rank)))
            loss = self.compute_loss()
            gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
            mean = ranks.reduce_sum(torch.cat([gradient.flatten() for gradient in gradients])) / ranks.size
            for weight, gradient in zip(weights, mean.split([weight.numel() for weight in weights]), strict=True):
                weight.grad = gradient.view_as(weight)
            warmup_factor = (step + 1) / (WARMUP_FRACTION * step_count + 1)
            rate_factor = min(warmup_factor, (1 - step / step_count) / (1 - WARMUP_FRACTION), 1)
            for optimizer, rates in zip(self.stage_optimizers, self.peak_rates, strict=True):
                for group, rate in zip(optimizer.param_groups, rates, strict=True):
                    group["lr"] = rate_factor * rate
                optimizer.step()
            self.after_step()
            losses.append(loss.detach())
            self.report_progress(step + 1)
        mean_loss = float(torch.stack(losses).mean())
        self.context.writer.add_scalar(f"{self.stage}/loss", mean_loss, steps.stop)
        self.report_progress(steps.stop, f"loss {mean_loss:.3f}")
