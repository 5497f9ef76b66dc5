"""A LISTA in standard torch ops."""

import torch
from torch import Tensor, nn

from pycsx.ops.message_passing import Scheme, run_in_torch
from pycsx.solvers.whitened import Whitened


class ReferenceLISTA(nn.Module):
    """Every linear map is a dense matrix that multiplies rows from the right."""

    projection: Tensor
    columns: Tensor
    backprojections: Tensor
    couplings: Tensor | None
    synthesis: Tensor
    schedule: Tensor
    prior: Tensor | None
    power: Tensor | None

    def __init__(
        self,
        whitened: Whitened,
        scheme: Scheme,
        backprojections: Tensor | None = None,
        couplings: Tensor | None = None,
    ) -> None:
        super().__init__()
        system, template = whitened.system, scheme.schedule
        (m, self.n), self.shape = system.operator.shape, system.sensing.signal_shape
        projection, _, self.out_of_range_count = whitened.project(torch.eye(m).to(template))
        self.rule = scheme.rule
        matrix = whitened.operator.to_dense(template.dtype, template.device) * whitened.gain
        if backprojections is None:
            backprojections = matrix if whitened.backprojection is None else whitened.backprojection
        synthesis = template.new_ones(self.n) / whitened.scales
        if system.basis is not None:
            synthesis = system.basis.apply(synthesis.diag())
        tensors = {
            "projection": projection,
            "columns": matrix.T,
            "backprojections": backprojections,
            "couplings": couplings,
            "synthesis": synthesis,
            "schedule": scheme.schedule,
            "prior": scheme.prior,
            "power": whitened.power,
        }
        for name, tensor in tensors.items():
            copy = None if tensor is None else tensor.detach().contiguous().clone()
            self.register_buffer(name, copy)

    def forward(self, y: Tensor) -> Tensor:
        """Map measurements `y` `[B, m]` to signals `[B, *shape]`."""

        def backproject(residual: Tensor, x: Tensor, layer: int) -> Tensor:
            matrices = self.backprojections
            update = residual @ (matrices[layer] if matrices.dim() == 3 else matrices)
            return update if self.couplings is None else update + x @ self.couplings[layer]

        projected, energy = y @ self.projection, None
        if self.out_of_range_count:
            energy = (y - projected @ self.projection.T).square().sum(dim=1)
        scheme = Scheme(
            self.rule, self.n, self.schedule, self.prior, self.power, self.out_of_range_count
        )
        x, _ = run_in_torch(
            scheme, projected, energy, len(self.schedule), lambda x: x @ self.columns, backproject
        )
        x = x * self.synthesis if self.synthesis.dim() == 1 else x @ self.synthesis
        return x.reshape(-1, *self.shape)
