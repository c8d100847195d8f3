"""Lightning's DDP strategy, with the model wrapped on the stream that trains it."""

from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.nn.parallel import DistributedDataParallel


class SameStreamDDP(DDPStrategy):
    """Lightning wraps the model on a side stream, which only the capture of a whole step in a CUDA graph needs.

    The gradients are then accumulated on that stream, so every backward pass synchronises with it, and PyTorch warns.
    """

    def _setup_model(self, model: nn.Module) -> DistributedDataParallel:
        return DistributedDataParallel(model, device_ids=self.determine_ddp_device_ids(), **self._ddp_kwargs)
