"""models/lenet.net as a PyTorch script that wastes nothing: resident data, no loader, a fused update.

It is eager, because torch.compile takes longer to start than it saves on a run so short.
"""

import argparse
import gzip
import math
from pathlib import Path

import numpy as np
import torch
from torch import nn

from benchmarks import keep_freed_memory

BATCH, RATE = 32, 0.01


def read(folder, split):
    def content(field, header):
        path = min(folder.glob(f"{split}-{field}*"))
        raw = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        return np.frombuffer(raw, np.uint8, offset=header)

    images, labels = content("images", 16).astype(np.float32), content("labels", 8).astype(np.int64)
    return torch.from_numpy(images).view(-1, 1, 28, 28), torch.from_numpy(labels)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    for name in ("epochs", "seed", "threads"):
        parser.add_argument(f"--{name}", type=int, required=True)
    options = parser.parse_args()
    keep_freed_memory()
    torch.set_flush_denormal(True)
    torch.set_num_threads(options.threads)
    torch.manual_seed(options.seed)

    (x, y), (test_x, test_y) = read(options.data, "train"), read(options.data, "t10k")
    std, mean = torch.std_mean(x)
    for images in (x, test_x):
        images.sub_(mean).div_(std)
    # Pooling first gives the same result, with a quarter of the work for the ReLU.
    model = nn.Sequential(
        *(nn.Conv2d(1, 6, 5), nn.MaxPool2d(2), nn.ReLU(True)),
        *(nn.Conv2d(6, 16, 5), nn.MaxPool2d(2), nn.ReLU(True), nn.Flatten()),
        *(nn.Linear(256, 120), nn.ReLU(True), nn.Linear(120, 84), nn.ReLU(True), nn.Linear(84, 10)),
    ).to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), RATE, momentum=0.9, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.epochs * math.ceil(len(x) / BATCH))

    for epoch in range(1, options.epochs + 1):
        print(f"epoch {epoch} starts", flush=True)
        for samples in torch.randperm(len(x)).split(BATCH):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[samples]), y[samples]).backward()
            optimizer.step()
            schedule.step()
        with torch.inference_mode():
            choices = torch.cat([model(images).argmax(1) for images in test_x.split(500)])
        print(f"epoch {epoch}: validation accuracy {(choices == test_y).sum().item() / len(test_y):.2%}", flush=True)


if __name__ == "__main__":
    main()
