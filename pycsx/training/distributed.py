"""Data-parallel training: each process takes a shard of every batch, and all take the same step."""

import atexit
from collections.abc import Callable, Iterable

import torch
import torch.distributed as dist
from torch import Tensor


class ProcessGroup:
    """The default process group, started here under torchrun. Otherwise, this process alone."""

    def __init__(self, device: torch.device) -> None:
        if device.type == "cuda" and (dist.is_torchelastic_launched() or dist.is_initialized()):
            torch.cuda.set_device(device)  # NCCL runs object collectives on the current device
        if dist.is_torchelastic_launched() and not dist.is_initialized():
            dist.init_process_group(dist.get_default_backend_for_device(device))
            atexit.register(dist.destroy_process_group)
        self.size = dist.get_world_size() if dist.is_initialized() else 1
        self.rank = dist.get_rank() if dist.is_initialized() else 0

    def broadcast_from_rank_zero(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite `tensors` with their values on rank 0."""
        for tensor in tensors if self.size > 1 else ():
            dist.broadcast(buffer := tensor.detach().contiguous(), 0)
            tensor.detach().copy_(buffer)

    def check_same_arguments(self, compute_digest: Callable[[], str]) -> None:
        """Raise unless every process computes the same digest."""
        if self.size > 1:
            digests = [""] * self.size
            dist.all_gather_object(digests, compute_digest())
            if len(set(digests)) > 1:
                raise ValueError(
                    "every process must pass the same x, A and settings to fit, which shards the "
                    f"batches itself, got {len(set(digests))} different ones"
                )

    def map_shards(self, function: Callable[[slice], Tensor], template: Tensor) -> Tensor:
        """Compute a value for each entry of `template`. Only the local shard has gradients."""
        if self.size == 1:
            return function(slice(None))
        shard = slice(*(len(template) * rank // self.size for rank in (self.rank, self.rank + 1)))
        values = torch.zeros_like(template).requires_grad_(torch.is_grad_enabled()).clone()
        if shard.stop > shard.start:
            values[shard] = function(shard)
        dist.all_reduce(total := values.detach().clone())
        return total + (values - values.detach())

    def sum_gradients(self, parameters: Iterable[Tensor]) -> None:
        """Replace each gradient by its sum over the processes."""
        if self.size == 1:
            return
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in trained]
        dist.all_reduce(total := torch.cat([grad.flatten() for grad in grads]))
        for parameter, grad in zip(trained, total.split([p.numel() for p in trained]), strict=True):
            parameter.grad = torch.empty_like(parameter).copy_(grad.view(parameter.shape))
