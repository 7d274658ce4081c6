"""Bags, sequences, graphs and product spaces as the inputs of models."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose
from oracles import assert_gradient, gaussian
from sklearn.model_selection import cross_val_score

from jaxrk_plus import GPRegressor, KernelLogisticRegression, kern
from jaxrk_plus.kern import ColumnKernel, GaussianKernel, NestedKernel, TableKernel
from jaxrk_plus.models import gpr, klr
from jaxrk_plus.reduce import BalancedRed, Kmer, SparseReduce
from jaxrk_plus.rkhs import CombVec, FiniteVec, embed_bags

RNG = np.random.default_rng(0)
SPREADS = RNG.uniform(0.3, 2, 80)
BAGS = [s * RNG.normal(size=(RNG.integers(8, 16), 2)) for s in SPREADS]
NESTED = 2.0 * NestedKernel(GaussianKernel(1.0), GaussianKernel(0.5))


def test_bags_give_the_model_of_their_gram_matrix():
    means = np.array([[gaussian(a, b).mean() for b in BAGS] for a in BAGS])
    gram = 2 * np.exp(-2 * (np.diag(means)[:, None] + np.diag(means) - 2 * means))
    wanted = gram[60:, :60] @ np.linalg.solve(
        gram[:60, :60] + 0.1 * np.eye(60), SPREADS[:60]
    )
    model = GPRegressor(NESTED, noise=0.1, normalize_y=False, tune=False)
    assert_allclose(model.fit(BAGS[:60], SPREADS[:60]).predict(BAGS[60:]), wanted)
    assert_allclose(model.predict([BAGS[70].tolist()]), wanted[10])


@pytest.mark.slow
def test_bags_tune_whatever_their_units_order_and_container():
    clean = GPRegressor().fit(BAGS[:60], SPREADS[:60])
    assert clean.score(BAGS[60:], SPREADS[60:]) > 0.6
    odd = pd.Series([pd.DataFrame(bag[::-1] * [1e-6, 50] + [0, 1.7e9]) for bag in BAGS])
    model = GPRegressor().fit(odd[:60][::-1], SPREADS[:60][::-1])
    assert_allclose(
        model.predict(odd[60:], True), clean.predict(BAGS[60:], True), atol=0.01
    )
    again = GPRegressor(clean.kernel_, noise=clean.noise_, tune=False).fit(
        BAGS[:60], SPREADS[:60]
    )
    assert_allclose(again.predict(BAGS[60:]), clean.predict(BAGS[60:]), atol=1e-8)


def test_a_criterion_is_differentiable_in_the_inner_and_outer_kernel(x64):
    def criterion(kernel):
        return klr.cv_loss(
            embed_bags(kernel, BAGS[:20]),
            SPREADS[:20] > 1,
            np.arange(20) % 4,
            tol=1e-10,
            solver="cg",
        )

    assert_gradient(criterion, NESTED)


@pytest.mark.slow
def test_sequences_are_classified_by_their_k_mers(rng, x64):
    labels = np.arange(80) % 2
    texts = ["".join(rng.choice(list("acgt"), rng.integers(4, 12))) for _ in labels]
    texts = [
        t[:3] + ("gggccc" if label else "gcgcgc") + t[3:]
        for t, label in zip(texts, labels, strict=True)
    ]
    table = TableKernel(0.9 * np.eye(4) + 0.1, "acgt")
    windows = [sliding_window_view(table.encode([t])[0], 3) for t in texts]
    model = KernelLogisticRegression(table).fit(windows[:50], labels[:50])
    assert model.score(windows[50:], labels[50:]) == 1

    # With `Kmer`, a window is the sum of its symbols, under an outer kernel.
    symbols = table.encode([t[:10] for t in texts]).reshape(-1, 1)
    kmers = FiniteVec(9 * GaussianKernel(0.5), FiniteVec(table, symbols, [Kmer(3, 10)]))
    features = kmers.extend_reduce([BalancedRed(8)])
    scores = klr.fit(features[:50], labels[:50])(features[50:])
    assert np.mean(scores.argmax(1) == labels[50:]) > 0.9


def test_graphs_are_told_apart_by_their_neighbourhoods(rng, x64):
    # Rings of equally many red and blue nodes, which alternate or lie in two arcs.
    sizes, alternate = 2 * rng.integers(4, 9, 30), np.arange(30) % 2
    colours = [
        np.arange(n) % 2 if a else np.arange(n) < n / 2
        for n, a in zip(sizes, alternate, strict=True)
    ]
    nodes = np.concatenate(colours)[:, None] + 0.1 * rng.normal(size=(sizes.sum(), 1))
    starts = np.cumsum(sizes) - sizes
    rings = [
        s + (np.arange(n)[:, None] + [-1, 0, 1]) % n
        for s, n in zip(starts, sizes, strict=True)
    ]
    around = FiniteVec(GaussianKernel(0.5), nodes, [SparseReduce(rings)])
    graphs = FiniteVec(GaussianKernel(0.3), around, [SparseReduce.from_sizes(sizes)])
    model = gpr.fit(graphs[:20], alternate[:20], noise=0.01)
    assert_allclose(model(graphs[20:]), alternate[20:], atol=0.25)


@pytest.mark.slow
def test_a_product_of_bags_and_rows_is_tuned(rng):
    sign = rng.choice([-1e3, 1e3], (80, 1)) + rng.normal(size=(80, 1))
    y = SPREADS * np.sign(sign[:, 0])

    def inputs(rows):
        bags = embed_bags(NestedKernel(GaussianKernel()), BAGS[rows])
        return CombVec(bags, FiniteVec(GaussianKernel(), sign[rows]), jnp.multiply)

    model = GPRegressor().fit(inputs(slice(60)), y[:60])
    assert model.score(inputs(slice(60, 80)), y[60:]) > 0.9


def test_each_part_of_a_kernel_gets_the_scale_of_what_it_sees(rng):
    x = np.column_stack([rng.integers(0, 3, 120), 1e6 + 1e3 * rng.normal(size=120)])
    x = np.column_stack([x, np.exp(rng.normal(size=120))])
    y = x[:, 0] * np.sin(x[:, 1] / 1e3) + np.sin(np.log(x[:, 2]))
    logarithm = kern.FeatureMapKernel(lambda v: 1e4 * jnp.log(v), GaussianKernel())
    by_class = ColumnKernel(TableKernel(np.eye(3)), 0) * ColumnKernel(
        GaussianKernel(), 1
    )
    model = GPRegressor(by_class + ColumnKernel(logarithm, 2)).fit(x[:90], y[:90])
    assert model.score(x[90:], y[90:]) > 0.99
    with pytest.raises(ValueError, match="0 to 2, not 3"):
        model.predict([[3, 1e6, 1]])


def test_scikit_learn_can_split_a_vector_into_folds():
    model = GPRegressor(noise=0.1, tune=False)
    assert cross_val_score(model, embed_bags(NESTED, BAGS), SPREADS, cv=2).min() > 0.5


def test_bags_and_tables_are_not_mistaken_for_each_other():
    model = GPRegressor(NESTED, noise=0.1, normalize_y=False, tune=False).fit(
        BAGS[:60], SPREADS[:60]
    )
    for inputs, message in [
        (BAGS[0], "fitted on a list of bags"),
        ([BAGS[0][:, :1]], "has 1 features.* expecting 2"),
        ([BAGS[0], np.nan * BAGS[1]], "Bag 1 of X contains NaN"),
        ([pd.DataFrame(BAGS[0]), pd.DataFrame(BAGS[0])[[1, 0]]], "same columns"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.predict(inputs)
