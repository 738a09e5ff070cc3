"""Teach a tiny student to predict a bank's vectors: python scripts/distil.py data/quickstart/index teacher"""

import argparse

import numpy as np
import torch
from PIL import Image
from torch import nn

from shardmill.loaders import ResumableLoader, TarImages

SIZE = 32


def to_tensor(image: Image.Image) -> torch.Tensor:
    return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 64 - 2


def distil(index: str, bank: str, epochs: int) -> None:
    images = TarImages(index, to_tensor, banks=[bank], missing="drop", size=SIZE)
    loader, targets = ResumableLoader(images, 32), images.targets[bank]
    torch.manual_seed(0)
    student = nn.Sequential(
        nn.Conv2d(3, 32, 5, stride=3), nn.GELU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, targets.shape[1])
    )
    optimizer = torch.optim.AdamW(student.parameters(), lr=1e-2)
    for epoch in range(epochs):
        total = 0.0
        for pixels, rows in loader:
            loss = nn.functional.mse_loss(student(pixels), targets[rows].float())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            total += loss.item()
        print(f"epoch {epoch}: loss {total / len(loader):.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("index")
    parser.add_argument("bank")
    parser.add_argument("--epochs", type=int, default=5)
    distil(**vars(parser.parse_args()))
