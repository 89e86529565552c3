"""Train a network on scikit-learn's 1,797 handwritten digits."""

from pathlib import Path

import joblib
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.metrics import ConfusionMatrixDisplay
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

from barca import asset, collect, output_dir, param, partitions, pick, scratch_dir, sink


@asset(outputs=["train", "validation", "test"])
def digits() -> dict:
    images, labels = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(images / 16, labels, test_size=0.2, random_state=0)
    x, x_check, y, y_check = train_test_split(x, y, test_size=0.25, random_state=0)
    return {"train": (x, y), "validation": (x_check, y_check), "test": (x_test, y_test)}


def fit(data: tuple, rate: float, epochs: int, units: int) -> MLPClassifier:
    """Train a network, saving it after each epoch so that a retry goes on from there."""
    checkpoint = scratch_dir() / "checkpoint.joblib"
    network = MLPClassifier((units,), learning_rate_init=rate, random_state=0)
    network, done = joblib.load(checkpoint) if checkpoint.exists() else (network, 0)
    for epoch in range(done, epochs):
        network.partial_fit(*data, classes=range(10))
        joblib.dump((network, epoch + 1), partial := checkpoint.with_suffix(".partial"))
        partial.replace(checkpoint)  # in one step, so that a kill leaves no half-written file
    return network


@asset(
    partitions={"rate": partitions([0.001, 0.01, 0.1])},
    inputs={"train": pick(digits, "train"), "check": pick(digits, "validation"), "settings": param("train")},
)
def sweep(rate: float, train: tuple, check: tuple, settings: dict) -> dict:
    return {"accuracy": fit(train, rate, **settings).score(*check)}


@asset(
    inputs={"train": pick(digits, "train"), "trials": collect(sweep), "settings": param("train")},
    timeout_seconds=None,
    retries=3,
)
@sink("out/model/")
def model(train: tuple, trials: dict, settings: dict) -> Path:
    rate = max(trials, key=lambda each: trials[each]["accuracy"])
    joblib.dump(fit(train, rate, **settings), output_dir() / "network.joblib")
    (output_dir() / "rate.txt").write_text(f"{rate}\n")
    return output_dir()


@asset(inputs={"folder": model, "test": pick(digits, "test")})
def metrics(folder: Path, test: tuple) -> dict:
    return {"accuracy": round(joblib.load(folder / "network.joblib").score(*test), 3)}


@asset(inputs={"folder": model, "test": pick(digits, "test")})
@sink("out/confusion.png")
def confusion(folder: Path, test: tuple) -> Path:
    figure, path = Figure(), output_dir() / "confusion.png"
    ConfusionMatrixDisplay.from_estimator(joblib.load(folder / "network.joblib"), *test, ax=figure.subplots())
    figure.savefig(path)
    return path
