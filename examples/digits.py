"""Handwritten digits 1, 2 and 8, by RBF networks and support vector machines.

    python examples/digits.py usps.npz

The file holds the US Postal Service digits as `X_train`, `y_train`, `X_test` and
`y_test`. docs/svm.md says where they come from.
"""

import argparse

import jax
import numpy as np

from jaxrk_plus import RBFNetClassifier, SVMClassifier
from jaxrk_plus.kern import GaussianKernel
from jaxrk_plus.models import rbfnet
from jaxrk_plus.rkhs import FiniteVec


def read(path, digits):
    """Return the training and test rows of some digits, each scaled to unit length."""
    parts = np.load(path)
    for half in ("train", "test"):
        chosen = np.isin(parts[f"y_{half}"], digits)
        x = parts[f"X_{half}"][chosen].astype(float)
        yield x / np.linalg.norm(x, axis=1, keepdims=True)
        yield parts[f"y_{half}"][chosen]


def errors(model, x, y):
    return f"{np.sum(model.predict(x) != y)}/{len(y)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="an .npz file of the digits")
    path = parser.parse_args().data

    x, y, x_test, y_test = read(path, (1, 8))
    print("1 against 8, RBF network of 4 centres: half the mean squared error")
    for training in ("joint", "two_block"):
        network = rbfnet.fit(
            FiniteVec(GaussianKernel(2 / np.sqrt(2)), x),
            y == 8,
            centers=4,
            ridge=1e-7,
            training=training,
            key=jax.random.key(0),
            max_iter=100,
        )
        test = np.mean((network(x_test) - (y_test == 8)) ** 2) / 2
        print(
            f"  {training}: initial {network.initial_error:.4f}, training "
            f"{network.error:.4f}, test {test:.4f}; gradient norm "
            f"{network.gradient_norm:.1e} after {network.steps} evaluations"
        )

    print("1 against 8, SVM with exp(-0.02 r²)")
    for bound in (1, 10, 100, np.inf):
        svm = SVMClassifier(GaussianKernel(5.0), C=bound, probability=False).fit(x, y)
        print(
            f"  C = {bound}: objective {svm.objective_[0]:.2f}, {len(svm.support_)} "
            f"support vectors, errors {errors(svm, x, y)} in training and "
            f"{errors(svm, x_test, y_test)} in testing"
        )

    x, y, x_test, y_test = read(path, (1, 2, 8))
    print("1, 2 and 8, tuned: test errors")
    for model in (RBFNetClassifier(), SVMClassifier()):
        print(f"  {model!r}: {errors(model.fit(x, y), x_test, y_test)}")


if __name__ == "__main__":
    main()
