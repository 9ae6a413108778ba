"""torch's types for fields. A dataclass evaluates its annotations, so `torch.Tensor` there would import torch."""

lazy import torch

type Tensor = torch.Tensor
type Device = torch.device
