"""The models of `models.py`, as a PyTorch user writes them for speed: SDPA and channels last."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def conv_norm(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *conv_norm(inputs, width, 1),
            nn.ReLU(inplace=True),
            *conv_norm(width, width, 3, stride),
            nn.ReLU(inplace=True),
        )
        self.last_conv, self.last_norm = conv_norm(width, 4 * width, 1)
        self.skip = (
            nn.Identity() if inputs == 4 * width else conv_norm(inputs, 4 * width, 1, stride)
        )

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.skip(x) + self.last_norm(self.last_conv(self.body(x))), inplace=True)


def resnet() -> nn.Module:
    layers, inputs = [*conv_norm(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)], 64
    for i, blocks in enumerate((3, 4, 6, 3)):
        for j in range(blocks):
            layers.append(Bottleneck(inputs, 64 << i, 2 if i and not j else 1))
            inputs = 256 << i
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))
    return model.to(memory_format=torch.channels_last)


class UNet3D(nn.Module):
    def __init__(self) -> None:
        super().__init__()

        def block(inputs: int, width: int) -> nn.Sequential:
            return nn.Sequential(
                *(
                    layer
                    for n in (inputs, width)
                    for layer in (
                        nn.Conv3d(n, width, 3, padding=1, bias=False),
                        nn.GroupNorm(8, width),
                        nn.ReLU(inplace=True),
                    )
                )
            )

        self.encoders = nn.ModuleList([block(4, 32), block(32, 64)])
        self.down = nn.ModuleList(nn.Conv3d(n, n, 2, 2) for n in (32, 64))
        self.middle = block(64, 128)
        self.up = nn.ModuleList(nn.ConvTranspose3d(2 * n, n, 2, 2) for n in (64, 32))
        self.decoders = nn.ModuleList(block(2 * n, n) for n in (64, 32))
        self.head = nn.Conv3d(32, 8, 1)
        self.to(memory_format=torch.channels_last_3d)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for encoder, down in zip(self.encoders, self.down, strict=True):
            skips.append(encoder(x))
            x = down(skips[-1])
        x = self.middle(x)
        for up, decoder in zip(self.up, self.decoders, strict=True):
            x = decoder(torch.cat([up(x), skips.pop()], 1))
        return self.head(x).movedim(1, -1)


def attend(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    """Attention over `[batch, time, heads, size]`, with the heads joined in the result."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    y = F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=k.shape != q.shape)
    return y.transpose(1, 2).flatten(2)


class Block(nn.Module):
    def __init__(self, causal: bool, width: int = 768) -> None:
        super().__init__()
        self.causal = causal
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU("tanh"),
            nn.Linear(4 * width, width),
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.out(attend(*self.qkv(x).unflatten(2, (-1, 64)).chunk(3, 2), self.causal))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(50304, 768), nn.Embedding(1024, 768)
        blocks = (Block(causal=True) for _ in range(12))
        self.body = nn.Sequential(*blocks, nn.LayerNorm(768), nn.Linear(768, 50304, bias=False))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.body(self.tokens(tokens) + self.positions.weight[: tokens.shape[1]])


class ViT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, 768, 16, 16).to(memory_format=torch.channels_last)
        self.token = nn.Parameter(0.02 * torch.randn(1, 1, 768))
        self.positions = nn.Parameter(0.02 * torch.randn(197, 768))
        self.body = nn.Sequential(*(Block(causal=False) for _ in range(12)), nn.LayerNorm(768))
        self.head = nn.Linear(768, 1000)

    def forward(self, images: Tensor) -> Tensor:
        x = self.patches(images).flatten(2).transpose(1, 2)
        x = torch.cat([self.token.expand(len(x), -1, -1), x], 1) + self.positions
        return self.head(self.body(x)[:, 0])


def rotate(x: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    frequencies = 10_000.0 ** (-torch.arange(half, device=x.device) / half)
    angles = torch.outer(torch.arange(x.shape[1], device=x.device), frequencies)[:, None]
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


class LlamaBlock(nn.Module):
    def __init__(self, width: int = 1024, hidden: int = 2816) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.RMSNorm(width), nn.RMSNorm(width)
        self.qkv = nn.ModuleList(nn.Linear(width, width // n, bias=False) for n in (1, 4, 4))
        self.out = nn.Linear(width, width, bias=False)
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        h = self.norm1(x)
        q, k, v = (linear(h).unflatten(2, (-1, 64)) for linear in self.qkv)
        x = x + self.out(attend(rotate(q), rotate(k), v, causal=True))
        h = self.norm2(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


def llama() -> nn.Module:
    blocks = (LlamaBlock() for _ in range(12))
    head = nn.Linear(1024, 32000, bias=False)
    return nn.Sequential(nn.Embedding(32000, 1024), *blocks, nn.RMSNorm(1024), head)


MODELS = {"resnet": resnet, "gpt": GPT, "unet": UNet3D, "vit": ViT, "llama": llama}
