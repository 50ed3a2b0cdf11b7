"""Compares rules that prune or quantise gradients.

Trains on scikit-learn's digits with each rule, and plots the accuracy against the time of a step.
"""

import argparse
import statistics
import time
from typing import NamedTuple

import torch
from digits import BATCH, CLASSES, TEST_IMAGES, load
from matplotlib.figure import Figure
from torch import nn

import convgrad.nn
from convgrad.rules import ErrorFeedback, Prune, Quantize, RandomChannels, TopChannels


class Result(NamedTuple):
    accuracy: float  # on the test images, as is the loss
    loss: float
    seconds: float  # of the median step


def rules() -> dict[str, nn.Module | None]:
    torch.manual_seed(0)  # the random rules draw their seeds from it
    return {
        "no rule": None,
        "top 1/4 of channels": TopChannels(1 / 4),
        "top 1/4, for weights only": TopChannels(1 / 4, gradients="weight"),
        "random 1/4 of channels": RandomChannels(1 / 4),
        "90% zeros": Prune(0.9),
        "int8": Quantize("int8"),
        "log4": Quantize("log4"),
        "int4 with error feedback": ErrorFeedback(Quantize("int4")),
    }


def train(rule: nn.Module | None, width: int, epochs: int, device: str) -> Result:
    images, labels = load(device)
    torch.manual_seed(0)
    layers: list[nn.Module] = []
    for inputs in (1, width, width):
        layers += [nn.Conv2d(inputs, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AvgPool2d(4), nn.Flatten(), nn.Linear(4 * width, CLASSES)).to(device)
    convgrad.nn.convert(model, rule=rule)

    optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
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
        schedule.step()
    with torch.no_grad():
        scores = model.eval()(images[:TEST_IMAGES])
    right = scores.argmax(1) == labels[:TEST_IMAGES]
    loss = nn.functional.cross_entropy(scores, labels[:TEST_IMAGES])
    return Result(float(right.float().mean()), float(loss), statistics.median(seconds))


def plot(results: dict[str, Result], path: str) -> None:
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="time of a step, ms", ylabel="test accuracy, %")
    for name, result in results.items():
        axes.scatter(result.seconds * 1000, result.accuracy * 100, label=name)
    figure.legend(loc="outside right upper")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--width", type=int, default=128, help="channels of each layer")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--plot", default="pruning.png", metavar="FILE")
    args = parser.parse_args()
    results = {}
    for name, rule in rules().items():
        accuracy, loss, seconds = results[name] = train(rule, args.width, args.epochs, args.device)
        quality = f"test accuracy {accuracy:6.1%}   loss {loss:.3f}"
        print(f"{name:28}{quality}   {seconds * 1e3:6.2f} ms a step", flush=True)
    plot(results, args.plot)
    print(f"Plot: {args.plot}")


if __name__ == "__main__":
    main()
