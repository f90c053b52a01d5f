"""A feature extractor with its output dimension, preprocessing and precision."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from cowa_plugin.data.views import Preprocessing
from cowa_plugin.models.dinov2 import is_dinov2

EMBEDDINGS_BACKBONE = "embeddings"
MAX_BFLOAT16_ERROR = 0.1  # Relative L2 error of the features. ResNets and ViTs stay below 0.03.
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)  # Pillow's RGB to grayscale conversion.


class Backbone(nn.Module):
    """Wraps `net`, which maps a batch of images to N x `out_features`.

    Only `net` runs in reduced precision; later layers, losses and scores use float32.

    Args:
        net: Takes N x 3 x crop x crop images.
        out_features: The feature dimension. `Backbone.around` measures it.
        preprocessing: Converts images to the input of `net`.
        pretrained: If false, `net` trains at the full learning rate, and is frozen only after source
            training.
    """

    allows_int8 = False
    """Whether a frozen pass may use int8. `model.json` stores it, and older pickles get this default."""

    def __init__(
        self, net: nn.Module, out_features: int, preprocessing: Preprocessing, pretrained: bool
    ) -> None:
        super().__init__()
        # Models saved with `torch.save` store these attribute names, including the private one.
        self.net = net
        self.out_features = out_features
        self.preprocessing = preprocessing
        self.pretrained = pretrained
        self.name = ""
        self.options: dict[str, Any] = {}
        """Build arguments that `model.json` stores with `name`. `width` is the embedding dimension."""
        self.use_bfloat16 = False
        self.allows_fast_path = True
        self._suits_bfloat16: bool | None = None

    @classmethod
    def around(cls, net: nn.Module, preprocessing: Preprocessing, pretrained: bool) -> Backbone:
        """Wrap `net`, and measure `out_features` with a forward pass: many models report it wrongly.

        Args:
            net: Maps a batch of images to N x D features. It is set to eval mode.
            preprocessing: Converts images to the input of `net`.
            pretrained: Whether `net` has pretrained weights.

        Returns:
            A backbone with `out_features` equal to D.
        """
        backbone = cls(net.eval(), 0, preprocessing, pretrained)
        with torch.no_grad():
            backbone.out_features = net(torch.zeros(1, *backbone.input_shape)).shape[1]
        return backbone

    @classmethod
    def from_embedding_dim(cls, embedding_dim: int) -> Backbone:
        """Return an identity backbone, for a model that takes precomputed embeddings."""
        backbone = cls(nn.Identity(), embedding_dim, Preprocessing(), pretrained=True)
        backbone.name = EMBEDDINGS_BACKBONE
        backbone.options = {"width": embedding_dim}
        return backbone

    @property
    def takes_embeddings(self) -> bool:
        return "width" in self.options

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one input: (channels, crop, crop), or (embedding dimension,)."""
        if self.takes_embeddings:
            return (self.options["width"],)
        return 1 if self.preprocessing.grey else 3, self.preprocessing.crop, self.preprocessing.crop

    @torch.no_grad()
    def supports_bfloat16(self, device: torch.device) -> bool:
        """Return whether the bfloat16 error on a test image is small. In some small networks it is 1/3."""
        if is_dinov2(self.name, self.options):  # Its error is below 0.03, and the test slows every command.
            return True
        if self._suits_bfloat16 is None and self.name and not self.takes_embeddings:
            channel_count, crop, _ = self.input_shape
            image_size = min((size for _, size in self.preprocessing.scales), default=crop)
            noise = torch.randn(1, channel_count, 14, 14, generator=torch.Generator().manual_seed(0))
            image = functional.interpolate(noise, image_size, mode="bilinear").to(device)
            training_modes = {module: module.training for module in self.net.modules()}
            expected = self.net.eval()(image)
            with torch.autocast(device.type, torch.bfloat16):
                error = (self.net(image) - expected).norm()
            for module, training in training_modes.items():
                module.training = training
            self._suits_bfloat16 = bool(error <= MAX_BFLOAT16_ERROR * expected.norm())
        return self._suits_bfloat16 is not False

    def create_identity_backbone(self) -> Backbone:
        """Return the replacement for this backbone in a model that takes its cached features."""
        return Backbone(nn.Identity(), self.out_features, Preprocessing(), pretrained=True)

    def forward(self, images: Tensor) -> Tensor:
        if self.preprocessing.grey and images.shape[1] == 3:
            images = (images * images.new_tensor(_LUMA_WEIGHTS)[:, None, None]).sum(1, keepdim=True)
        scales = self.preprocessing.scales
        if not scales:
            return self._run_net(images)
        if self.training:  # One random scale per step keeps memory use near that of a single-scale backbone.
            scales = (scales[int(torch.randint(len(scales), ()))],)
        return torch.stack([self._run_net(self._crop_and_resize(images, *scale)) for scale in scales]).mean(0)

    def _crop_and_resize(self, images: Tensor, crop_size: int, output_size: int) -> Tensor:
        height, width = (round(size * crop_size / self.preprocessing.crop) for size in images.shape[2:])
        top, left = (images.shape[2] - height) // 2, (images.shape[3] - width) // 2
        crops = images[:, :, top : top + height, left : left + width]
        if (height, width) != (output_size, output_size):
            crops = functional.interpolate(
                crops, output_size, mode="bilinear", antialias=height > output_size
            )
        return crops.contiguous(memory_format=torch.channels_last)

    def _run_net(self, images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, torch.bfloat16, enabled=self.use_bfloat16):
            return self.net(images).float()
