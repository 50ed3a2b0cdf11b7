"""Gradient pruning: each step updates only the filters whose grad_output is strongest.

Trains on scikit-learn's digits with several shares kept, and plots accuracy and time against the share.
"""

import argparse
import time
from functools import partial

import torch
from digits import BATCH, CLASSES, TEST_IMAGES, load
from matplotlib.figure import Figure
from torch import Tensor, nn

import convgrad as cg
import convgrad.nn

SHARES = (1, 1 / 2, 1 / 4, 1 / 8, 1 / 16)


def keep_strongest(share: float, dy: Tensor) -> cg.Lazy[Tensor]:
    strength = torch.linalg.vector_norm(dy, dim=(0, 2, 3))
    return cg.lazy(dy, channels=strength.topk(max(1, round(share * len(strength)))).indices)


def train(share: float, width: int, epochs: int, device: str) -> tuple[float, float]:
    """The test accuracy, and the median seconds of a step."""
    images, labels = load(device)
    layers: list[nn.Module] = []
    for inputs in (1, width, width):
        layers += [nn.Conv2d(inputs, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AvgPool2d(4), nn.Flatten(), nn.Linear(4 * width, CLASSES)).to(device)
    convgrad.nn.convert(model, weight_rule=partial(keep_strongest, share) if share < 1 else None)

    optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)
    seconds = []
    for _ in range(epochs):
        for batch in (TEST_IMAGES + torch.randperm(len(images) - TEST_IMAGES)).split(BATCH):  # type: ignore[no-untyped-call]
            start = time.perf_counter()
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
            loss.backward()  # type: ignore[no-untyped-call]
            optimizer.step()
            loss.item()  # waits for a GPU
            seconds.append(time.perf_counter() - start)
    with torch.no_grad():
        right = model.eval()(images[:TEST_IMAGES]).argmax(1) == labels[:TEST_IMAGES]
    return float(right.float().mean()), sorted(seconds)[len(seconds) // 2]


def plot(results: list[tuple[float, float]], path: str) -> None:
    figure = Figure(figsize=(8, 3), layout="constrained")
    for column, (label, unit) in enumerate([("test accuracy, %", 100), ("time of a step, ms", 1000)]):
        axes = figure.add_subplot(
            1, 2, column + 1, xscale="log", xlabel="share of filters kept", ylabel=label
        )
        axes.plot(SHARES, [row[column] * unit for row in results], marker="o")
        axes.set_xticks(SHARES, [f"1/{1 / share:.0f}" for share in SHARES])
        axes.minorticks_off()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--width", type=int, default=128, help="channels of each layer")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--plot", default="pruning.png", metavar="FILE")
    args = parser.parse_args()
    results = []
    for share in SHARES:
        accuracy, seconds = train(share, args.width, args.epochs, args.device)
        results.append((accuracy, seconds))
        print(
            f"kept {share:6.1%}   test accuracy {accuracy:6.1%}   {seconds * 1e3:6.2f} ms a step", flush=True
        )
    plot(results, args.plot)
    print(f"Plot: {args.plot}")


if __name__ == "__main__":
    main()
