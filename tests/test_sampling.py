import itertools

import jax
import numpy as np
import pytest
from examples import random_mdp

import gtdjax as gj
from gtdjax.engine.alias import AliasTable
from gtdjax.engine.randomness import philox


def implied_probabilities(table, edges):
    slots = np.repeat(table.slot_mask + 1.0, table.slot_mask + 1)
    own = table.threshold / 2.0**64
    return np.bincount(table.edges, (np.column_stack([1 - own, own]) / slots[:, None]).ravel(), edges)


@pytest.mark.parametrize("seed", range(5))
def test_alias_tables_keep_every_probability(seed):
    rng = np.random.default_rng(seed)
    rows = [rng.dirichlet(np.full(degree, rng.choice([0.3, 1, 1e9]))) for degree in rng.integers(1, 40, 30)]
    rows += [np.array([1e-9, 1 - 1e-9]), np.array([0.5, 0, 0.5]), np.full(7, 1 / 7)]
    probabilities = np.concatenate(rows)
    table = AliasTable.build(np.repeat(np.arange(len(rows)), list(map(len, rows))), probabilities)
    implied = implied_probabilities(table, len(probabilities))
    np.testing.assert_allclose(implied, probabilities, rtol=1e-9, atol=1e-15)
    assert implied[-9] == 0 and implied[-12] == pytest.approx(1e-9, rel=1e-9)


def test_transitions_and_noise_have_the_stated_law():
    """Each count within 4.5 standard errors."""
    mdp, path = random_mdp(), gj.sample(random_mdp().problem, 400_000, seed=7)
    edge = path.states[:-1], path.actions, path.states[1:]
    counts = np.zeros((5, 3, 5))
    np.add.at(counts, edge, 1)
    visits, chance = counts.sum((1, 2), keepdims=True), mdp.behavior[..., None] * mdp.transitions
    assert np.abs((counts - visits * chance) / np.sqrt(visits * chance * (1 - chance))).max() < 4.5
    np.testing.assert_array_equal(path.discounts, mdp.discount[edge])
    noise = (path.rewards - mdp.rewards[edge]) / mdp.reward_std
    for moment in (noise, noise**2 - 1, noise[1:] * noise[:-1], noise[128:] * noise[:-128], noise * path.actions):
        assert abs(moment.mean()) < 4.5 * moment.std() / np.sqrt(len(moment))


def test_the_first_state_follows_xi_independently_for_each_seed():
    """Each share within 4.5 standard errors."""
    problem = random_mdp().problem.with_features(np.eye(5))
    first = (
        gj.simulate(problem, gj.TD(0.1), steps=0, seeds=20_000, record={"state": lambda trace: trace})
        .state[:, 0]
        .values
    )
    assert np.abs((first.mean(0) - problem.xi) / np.sqrt(problem.xi * (1 - problem.xi) / 20_000)).max() < 4.5
    assert first[:20].argmax(1).tolist() == [gj.sample(problem, 0, seed).states[0] for seed in range(20)]


@pytest.mark.parametrize(
    "key, counter, first_words",
    [
        (0, (0, 0, 0, 0), 0x6627E8D5_E169C58D),
        (2**64 - 1, (2**32 - 1,) * 4, 0x408F276D_41C83B0E),
        (0x299F31D0_A4093822, (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344), 0xD16CFE09_94FDCCEB),
    ],
)
def test_philox_gives_the_known_answers_of_random123(key, counter, first_words):
    with jax.enable_x64():
        assert int(philox(np.uint64(key), counter)) == first_words


def test_a_longer_trajectory_extends_a_shorter_one():
    short, long = (gj.sample(random_mdp().problem, steps, seed=2**40) for steps in (17_000, 40_000))
    np.testing.assert_array_equal(short.states, long.states[:17_001])
    np.testing.assert_array_equal(short.rewards, long.rewards[:17_000])


def test_trajectories_are_the_same_on_every_version():
    """Stored studies are extended with more seeds, so these must never change."""
    path = gj.sample(gj.problems.garnet(reward_std=1.0), 130, seed=5)
    assert gj.sample(gj.problems.baird(), 12, seed=0).states.tolist() == [4, 2, 4, 3, 2, 0, 3, 5, 4, 4, 0, 5, 3]
    assert (path.states[-3:].tolist(), path.rewards[-1]) == (
        [19, 24, 10],
        pytest.approx(2.012096550665636, abs=1e-12),
    )


def test_replay_finds_what_the_states_determine():
    problem, algorithm = gj.problems.random_walk(), gj.GTDb(0.1, 0.2, lam=0.7)
    path = gj.sample(problem, 100, seed=0)
    full = gj.replay(problem, algorithm, path.states, path.actions, path.rewards, path.discounts)
    assert full.theta.dims == ("step", "feature") and full.step.values.tolist() == list(range(101))
    assert gj.replay(problem, algorithm, path.states.tolist()).equals(full)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0, 1, 2],), r"step 0 \(from state 0 to state 1\) is ambiguous.* pass actions"),
        (([0, 1, 7], [0, 0]), r"states\[2\] is 7"),
        (([0, 1, 2], [0]), "actions has shape"),
        (([0, 1, 2], [0, 3]), "step 1 .*action 3.* is not a transition"),
        (([0, 1], [0], [np.nan]), r"rewards\[0\] is nan"),
    ],
)
def test_replay_says_what_is_wrong_or_missing(arguments, message):
    with pytest.raises(ValueError, match=message):
        gj.replay(random_mdp().problem, gj.TD(0.1), *arguments)


def test_replay_needs_discounts_where_a_restart_looks_like_a_move():
    problem = gj.Problem.from_mdp(
        transitions=[[[0.5, 0.5]], [[0, 1]]], target=[[1], [1]], behavior=[[1], [1]], rewards=[1, 0], discount=0.9,
        features=[[1], [0]], start=0, terminal=[1],
    )  # fmt: skip
    with pytest.raises(ValueError, match="pass discounts"):
        gj.replay(problem, gj.TD(1.0), [0, 0, 0], [0, 0])
    assert gj.replay(problem, gj.TD(1.0), [0, 0, 0], discounts=[0, 0.9]).theta[:, 0].values.tolist() == [0, 1, 1.9]


def test_a_problem_with_large_tables_follows_its_trajectory():
    rng = np.random.default_rng(0)
    behavior, target = rng.dirichlet(np.full(200, 5.0), (2, 200))
    rewards, phi = rng.normal(size=(200, 200)), rng.normal(size=(200, 3))
    problem = gj.Problem.from_chains(target=target, behavior=behavior, rewards=rewards, discount=0.9, features=phi)
    states, theta = gj.sample(problem, 300, seed=0).states, np.zeros(3)
    for s, s2 in itertools.pairwise(states):
        theta += 0.05 * target[s, s2] / behavior[s, s2] * (rewards[s, s2] + (0.9 * phi[s2] - phi[s]) @ theta) * phi[s]
    result = gj.simulate(problem, gj.TD(0.05), steps=300, seeds=1, record=())
    np.testing.assert_allclose(result.final_theta[0], theta, atol=1e-10)
