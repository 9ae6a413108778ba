import tracemalloc

import networkx as nx
import numpy as np
import pytest
from scipy import optimize, special

from netsim.core.errors import RunError
from netsim.learning import hindsight
from netsim.learning.data.stream import LogisticStream
from netsim.learning.hindsight import optimum

NO_EDGES = np.empty((2, 0), np.int64), np.empty(0)


def draw(nodes, rounds, dim, batch=1, seed=0, heterogeneity=0.5):
    stream = LogisticStream(dim=dim, heterogeneity=heterogeneity)
    return stream.samples(seed, np.zeros(nodes, int), np.arange(nodes), 1, rounds, batch)


def joined(graph, kappa):
    edges = np.array(graph.edges, np.int64).reshape(-1, 2).T
    return edges, np.resize(np.array(kappa, float), edges.shape[1])


def loss(x, samples):
    return np.logaddexp(0, -np.einsum("tvbd,vd->tvb", samples, x)).mean(axis=(0, 2)).sum()


def gradient(x, samples):
    weights = special.expit(-np.einsum("tvbd,vd->tvb", samples, x))
    return -np.einsum("tvb,tvbd->vd", weights, samples) / weights[:, 0].size


def spans(nodes, edges):
    """The matrix that gives each model, then each edge's difference."""
    identity = np.eye(nodes)
    return np.vstack([identity, identity[edges[0]] - identity[edges[1]]])


def assert_feasible(x, edges, kappa, radius):
    assert np.linalg.norm(x, axis=1).max() <= radius * (1 + 1e-12)
    distances = np.linalg.norm(x[edges[0]] - x[edges[1]], axis=1)
    assert (distances <= kappa + 1e-6).all()
    assert not distances[kappa == 0].any()


def slsqp(samples, edges, kappa, radius):
    shape = samples.shape[1], samples.shape[3]
    rows, bounds = spans(shape[0], edges), np.append(np.full(shape[0], radius), kappa)
    constraint = {
        "type": "ineq",
        "fun": lambda x: (bounds**2 - np.square(rows @ x.reshape(shape)).sum(1)) / bounds,
        "jac": lambda x: np.einsum("c,cv,cd->cvd", -2 / bounds, rows, rows @ x.reshape(shape)).reshape(len(rows), -1),
    }
    found = optimize.minimize(
        lambda x: (loss(x.reshape(shape), samples), gradient(x.reshape(shape), samples).ravel()),
        np.zeros(np.prod(shape)),
        jac=True,
        method="SLSQP",
        constraints=constraint,
        options={"ftol": 1e-11, "maxiter": 2000},
    )
    assert constraint["fun"](found.x).min() > -1e-6
    return found.fun


@pytest.mark.parametrize("seed", range(60))
def test_random_problems_agree_with_slsqp(seed):
    random = np.random.default_rng(seed)
    nodes, rounds, dim, batch = (int(random.choice(each)) for each in ([2, 4, 7], [1, 3, 40], [1, 2, 6], [1, 3]))
    graph = nx.gnp_random_graph(nodes, random.choice([0, 0.3, 1]), seed, directed=seed % 3 == 0)
    problem = *joined(graph, random.choice([0.01, 0.1, 0.5, 3], 2)), random.choice([0.2, 1, 1, 5])
    samples = draw(nodes, rounds, dim, batch, seed)
    x = optimum(samples, *problem)
    assert_feasible(x, *problem)
    assert loss(x, samples) == pytest.approx(slsqp(samples, *problem), abs=1e-5)


@pytest.mark.parametrize(
    ("graph", "rounds", "dim", "radius"),
    [
        (nx.complete_graph(15), 1000, 50, 1.0),
        (nx.complete_graph(15), 1000, 50, 10.0),
        (nx.complete_graph(6), 20, 400, 1.0),
        (nx.complete_graph(20), 1, 1, 1.0),
        (nx.complete_graph(40), 100, 5, 1.0),
        (nx.star_graph(40), 100, 10, 1.0),
        (nx.cycle_graph(60), 100, 10, 1.0),
    ],
)
def test_larger_problems_meet_the_kkt_conditions(graph, rounds, dim, radius):
    samples, (edges, kappa) = draw(len(graph), rounds, dim, heterogeneity=0.1), joined(graph, 0.1)
    x = optimum(samples, edges, kappa, radius)
    assert (x.shape, x.dtype) == ((len(graph), dim), np.float64)
    assert_feasible(x, edges, kappa, radius)
    rows = spans(len(graph), edges)
    tight = rows[np.linalg.norm(rows @ x, axis=1) > np.append(np.full(len(graph), radius), kappa) - 1e-4]
    normals = np.einsum("cv,cd->vdc", tight, tight @ x).reshape(x.size, -1)
    slope = gradient(x, samples).ravel()
    assert optimize.nnls(normals, -slope)[1] < 2e-3 * np.linalg.norm(slope)


@pytest.mark.parametrize("kappa", [0, 1e-9])
def test_nodes_that_must_agree_pool_their_samples_within_each_component(kappa):
    samples, (edges, kappa) = draw(9, 30, 4), joined(nx.disjoint_union_all([nx.path_graph(3)] * 3), kappa)
    x = optimum(samples, edges, kappa, 1.0)
    assert_feasible(x, edges, kappa, 1.0)
    assert loss(x, samples) == pytest.approx(3 * slsqp(samples.reshape(30, 3, 3, 4), *NO_EDGES, 1.0), abs=1e-5)


def test_zero_and_positive_kappas_mix():
    samples, problem = draw(6, 30, 4), (*joined(nx.path_graph(6), [0, 0.1]), 1.0)
    x = optimum(samples, *problem)
    assert_feasible(x, *problem)
    pairs = slsqp(samples.reshape(30, 3, 2, 4), *joined(nx.path_graph(3), 0.1), 1.0)
    assert loss(x, samples) == pytest.approx(2 * pairs, abs=1e-5)


@pytest.mark.parametrize("kappa", [2, 1e300, np.inf])
def test_a_lone_sample_and_a_loose_kappa_put_the_model_on_the_sphere(kappa):
    samples = draw(5, 1, 300) / 20
    x = optimum(samples, *joined(nx.complete_graph(5), kappa), 1.0)
    lengths = np.linalg.norm(samples[0, :, 0].astype(float), axis=1)
    assert loss(x, samples) == pytest.approx(np.logaddexp(0, -lengths).sum(), abs=1e-5)


@pytest.mark.parametrize("radius", [2.0, 1e6])
def test_inside_the_ball_the_model_is_the_log_odds(radius):
    samples = np.array([1, 1, 1, -1], np.float32).reshape(4, 1, 1, 1)
    assert optimum(samples, *NO_EDGES, radius).item() == pytest.approx(np.log(3), abs=1e-4)


@pytest.mark.parametrize("radius", [30.0, 1e6])
def test_separable_data_and_a_wide_ball_leave_no_loss(radius):
    samples, problem = draw(5, 2, 50), (*joined(nx.complete_graph(5), 0.1), radius)
    x = optimum(samples, *problem)
    assert_feasible(x, *problem)
    assert loss(x, samples) < 1e-5


def test_many_samples_are_read_in_place():
    samples, problem = draw(200, 500, 10, batch=4), (*joined(nx.cycle_graph(200), 0.1), 1.0)
    original = samples.copy()
    tracemalloc.start()
    optimum(samples, *problem)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < samples.nbytes / 3
    np.testing.assert_array_equal(samples, original)


@pytest.mark.parametrize(("rounds", "batch", "tile"), [(40, 1, 50), (9, 4, 1), (2, 2, 1), (40, 1, 500)])
def test_samples_may_be_read_in_tiles_of_any_size(rounds, batch, tile, monkeypatch):
    monkeypatch.setattr(hindsight, "_TILE", tile)
    samples, problem = draw(5, rounds, 6, batch), (*joined(nx.cycle_graph(5), 0.1), 1.0)
    assert loss(optimum(samples, *problem), samples) == pytest.approx(slsqp(samples, *problem), abs=1e-5)


def test_many_rounds_are_read_only_a_few_times():
    samples, read = draw(15, 1000, 50, heterogeneity=0.1), []

    class Counted:
        shape = samples.shape

        def __getitem__(self, tile):
            read.append(samples[tile].size)
            return samples[tile]

    optimum(Counted(), *joined(nx.complete_graph(15), 0.1), 1.0)
    assert samples.size <= sum(read) <= 5 * samples.size


@pytest.mark.parametrize("graph", [nx.random_regular_graph(10, 200, 0), nx.grid_2d_graph(14, 14)])
def test_few_rounds_and_a_wide_ball_take_few_products_with_the_hessian(graph, monkeypatch):
    products, times = [], hindsight._Hessian.times
    monkeypatch.setattr(hindsight._Hessian, "times", lambda *given: products.append(1) or times(*given))
    problem = *joined(nx.convert_node_labels_to_integers(graph), 0.1), 10.0
    assert_feasible(optimum(draw(len(graph), 3, 50, heterogeneity=0.1), *problem), *problem)
    assert len(products) < 1500


@pytest.mark.parametrize("kappa", [1e-9, 1e-4])
def test_a_ball_far_wider_than_the_models_changes_nothing(kappa):
    samples, constraints = draw(15, 30, 2), joined(nx.complete_graph(15), kappa)
    wide, narrow = optimum(samples, *constraints, 1e6), optimum(samples, *constraints, 20.0)
    assert np.linalg.norm(narrow, axis=1).max() < 19
    assert loss(wide, samples) == pytest.approx(loss(narrow, samples), abs=1e-5)


def test_an_unconverged_answer_is_never_returned(monkeypatch):
    monkeypatch.setattr(hindsight, "_STEPS", 2)
    with pytest.raises(RunError, match="not found to within 1e-05"):
        optimum(draw(5, 50, 10), *joined(nx.complete_graph(5), 0.1), 1.0)
