"""What a table means: names, layouts and conventions give the right values, or a refusal that names the cause."""

import io
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse
import xarray as xr

import gtdjax as gj
from gtdjax.problems import read_tables
from gtdjax.storage.fingerprints import fingerprint
from gtdjax.studies import cli, study_file

STATES = ["good", "fair", "bad"]
ACTIONS = ["keep", "fix"]
P = np.array([[[0.5, 0.5, 0], [1, 0, 0]], [[0, 0.25, 0.75], [0.8, 0.2, 0]], [[0, 0, 1], [0.6, 0.3, 0.1]]])
R = np.array([[3, -1], [1, -2], [0, -4.0]])
PI = np.array([[0.9, 0.1], [0.7, 0.3], [0.2, 0.8]])
ARRAYS = {
    "transitions": P,
    "rewards": R,
    "target": PI,
    "behavior": np.full((3, 2), 0.5),
    "discount": 0.9,
    "features": np.eye(3),
}
EXAMPLE = Path(__file__).parents[1] / "docs/example"


def exact(transitions=P, rewards=R, target=PI, discount=0.9):
    by_edge = np.broadcast_to(rewards.reshape(rewards.shape + (1,) * (3 - rewards.ndim)), transitions.shape)
    chances = target[:, :, None] * transitions
    return np.linalg.solve(np.eye(len(target)) - discount * chances.sum(1), (chances * by_edge).sum((1, 2)))


def built(folder, **given):
    """The problem of ARRAYS with some tables replaced. Text of several lines is written to a file."""
    for name, text in given.items():
        if isinstance(text, str) and "\n" in text:
            (folder / f"{name}.csv").write_text(text, encoding="utf-8")
            given[name] = f"{name}.csv"
    tables = {name: table for name, table in (ARRAYS | given).items() if table is not None}
    return gj.Problem.from_mdp(**read_tables(folder, **tables))


def listed(transitions=P, rewards=R, states=STATES, actions=ACTIONS):
    rows = [
        (states[s], actions[a], states[t], transitions[s, a, t], rewards[(s, a, t)[: rewards.ndim]])
        for s, a, t in np.argwhere(transitions)
    ]
    return pd.DataFrame(rows, columns=["state", "action", "next_state", "probability", "reward"])


def stacked(table=P, states=STATES, actions=ACTIONS):
    index = pd.MultiIndex.from_product([states, actions], names=["state", "action"])
    return pd.DataFrame(table.reshape(-1, len(states)), index, states)


def by_action(table, states=STATES, actions=ACTIONS):
    return pd.DataFrame(table, pd.Index(states, name="state"), actions)


def test_names_are_matched_across_files_in_any_order(tmp_path):
    problem = built(
        tmp_path,
        transitions=stacked().iloc[:, [2, 1, 0]].to_csv(),
        rewards="Fix;Keep;State\n-4;0;BAD\n-1;3;Good\n-2;1;Fair\n",
        target="action,bad,good,fair\nfix,0.8,0.1,0.3\nkeep,0.2,0.9,0.7\n",
        behavior="state,action,probability\n" + "".join(f"{s},{a},0.5\n" for a in ACTIONS[::-1] for s in STATES),
        features="level,bias,condition\n0,1,bad\n1,1,good\n0.5,1,fair\n",
        theta0="bias,7\nlevel,8\n",
        interest="bad,good,fair\n3,1,2\n",
        start="fair",
    )
    assert (problem.state_names, problem.action_names) == (tuple(STATES), tuple(ACTIONS))
    np.testing.assert_allclose(problem.v, exact())
    assert problem.features.tolist() == [[1, 1], [0.5, 1], [0, 1]]
    assert (problem.theta0.tolist(), problem.interest.tolist(), problem.start.tolist()) == (
        [8, 7],
        [1, 2, 3],
        [0, 1, 0],
    )
    assert gj.theory.solve(problem, gj.TD(0.1)).v.sel(state="bad") == pytest.approx(exact()[2])


def test_a_table_without_names_needs_one_order_to_follow(tmp_path):
    files = {"rewards": by_action(R).to_csv(), "target": by_action(PI).iloc[::-1, ::-1].to_csv()}
    with pytest.raises(
        ValueError, match=r"transitions: .* order is ambiguous, since target has them as bad, fair, good"
    ):
        built(tmp_path, **files)
    np.testing.assert_allclose(built(tmp_path, **files, states=STATES, actions=ACTIONS).v, exact())
    read = read_tables(tmp_path, rewards="rewards.csv", target="target.csv")
    with pytest.raises(ValueError, match=r"transitions: .* order is ambiguous"):
        gj.Problem.from_mdp(**ARRAYS | read)


@pytest.mark.parametrize(
    "frame",
    [listed().iloc[[0, 3, 1, 7, 2, 4, 5, 6, 8, 9, 10]], listed(states=["s0", "s2", "s1"])],
    ids=["shuffled rows", "numbers out of order"],
)
def test_a_list_that_keeps_to_no_order_gives_none_to_an_array(frame):
    with pytest.raises(ValueError, match="order is ambiguous"):
        gj.Problem.from_mdp(**ARRAYS | {"transitions": frame, "rewards": None})


def test_names_label_the_messages(tmp_path):
    named = {"states": STATES, "actions": ACTIONS}
    for change, message in [
        ({"behavior": [[1, 0]] * 3}, "target in state 'good' takes action 'fix'"),
        ({"transitions": P * [[[1]], [[0.5]], [[1]]]}, "transitions for state 'fair', action 'keep' sums to 0.5"),
        ({"rewards": R * [1, np.inf]}, r"rewards\['good', 'fix'\] is -inf"),
        ({"start": "god"}, "'god' is not one of the states; did you mean 'good'"),
        (
            {"rewards": "state,keep,mend\ngood,1,1\nfair,1,1\nbad,1,1\n"},
            "rewards.csv: 'mend' is not one of the actions",
        ),
        ({"rewards": "state,keep,fix\ngood,1,1\nbad,1,1\n"}, "no number for state 'fair', action 'keep'"),
        ({"rewards": "1,5\n2,\n3,7"}, "line 2, column 2: '' is not a number"),
        ({"rewards": "state,keep,fix\ngood,1,x\nfair,1,x\nbad,1,x\n"}, "line 2, column 3: 'x' is not a number"),
    ]:
        with pytest.raises(ValueError, match=message):
            built(tmp_path, **named | change)


@pytest.mark.parametrize("dropped", [[], ["state"], ["action"]])
@pytest.mark.parametrize("header", [True, False])
def test_the_labels_of_rows_overrule_the_layout(tmp_path, dropped, header):
    blocks = stacked().reset_index().iloc[[0, 2, 4, 1, 3, 5]].drop(columns=dropped)
    problem = built(tmp_path, transitions=blocks.to_csv(index=False, header=header), layout="state-first")
    np.testing.assert_allclose(problem.v, exact())


def test_rows_without_labels_need_a_layout_and_other_labels_are_refused(tmp_path):
    blocks = pd.DataFrame(np.vstack(P.transpose(1, 0, 2)), columns=STATES)
    for text in (blocks.to_csv(), blocks.to_csv(index=False), blocks.to_csv(index=False, header=False)):
        with pytest.raises(ValueError, match=r"layout is ambiguous.*action-first"):
            built(tmp_path, transitions=text)
        np.testing.assert_allclose(built(tmp_path, transitions=text, layout="action-first").v, exact())
    for index in ([f"{a}/{s}" for a in ACTIONS for s in STATES], [0, 2, 4, 1, 3, 5]):
        with pytest.raises(ValueError, match="column 1 may label the rows"):
            built(tmp_path, transitions=blocks.set_axis(index).to_csv(), layout="state-first")


@pytest.mark.parametrize(("layout", "axes"), [("action-first", (1, 0, 2)), ("action-last", (0, 2, 1))])
def test_layout_turns_arrays_too_and_only_once(tmp_path, layout, axes):
    rng = np.random.default_rng(0)
    square = rng.dirichlet(np.ones(3), (3, 3))
    rewards = rng.normal(size=(3, 3, 3))
    policy = rng.dirichlet(np.ones(3), 3)
    others = {"target": policy, "behavior": policy, "discount": 0.9, "features": np.eye(3)}
    np.save(tmp_path / "p.npy", square.transpose(axes))
    tables = read_tables(tmp_path, transitions="p.npy", layout=layout)
    problem = gj.Problem.from_mdp(**tables, rewards=rewards.transpose(axes), **others)
    np.testing.assert_allclose(problem.v, exact(square, rewards, policy))
    with pytest.raises(ValueError, match=f'transitions has shape .* give layout="{layout}"'):
        gj.Problem.from_mdp(**ARRAYS | {"transitions": P.transpose(axes)})


def test_numbers_in_a_mat_file_count_from_1_or_are_refused(tmp_path):
    scipy.io.savemat(tmp_path / "m.mat", {"policy": [1, 1, 2], "lazy": [1, 1, 1], "first": 1, "last": 3})
    problem = built(tmp_path, target="m.mat:policy", start="m.mat:first")
    np.testing.assert_allclose(problem.v, exact(target=np.eye(2)[[0, 0, 1]]))
    assert problem.start.tolist() == [1, 0, 0]
    assert built(tmp_path, start="m.mat:first", terminal="m.mat:last", rewards=1).visited.tolist() == [1, 1, 0]
    for name, source in (("target", "m.mat:lazy"), ("start", "m.mat:first")):
        with pytest.raises(ValueError, match=f"{name} is ambiguous.*index_base"):
            built(tmp_path, **{name: source})
        with pytest.raises(ValueError, match=f"{name} is ambiguous.*index_base"):
            read_tables(tmp_path, **{name: source})
    np.testing.assert_allclose(built(tmp_path, target="m.mat:lazy", index_base=1).v, exact(target=np.eye(2)[[0] * 3]))


def test_a_number_beside_states_numbered_from_1_is_a_name_or_is_refused(tmp_path):
    files = {"transitions": listed(states=[1, 2, 3], actions=[1, 2], rewards=0 * R).to_csv(), "rewards": None}
    with pytest.raises(ValueError, match="start is ambiguous"):
        built(tmp_path, **files, start=1)
    for given in ({"start": "1"}, {"start": 0}, {"start": 1, "index_base": 1}, {"start": 1, "terminal": [3]}):
        assert built(tmp_path, **files, **given).start.tolist() == [1, 0, 0]
    files["transitions"] = listed(states=[1, 2, 3], actions=[1, 2]).to_csv()
    problem = built(tmp_path, **files, target="state,action\n3,1\n2,1\n1,1\n")
    np.testing.assert_allclose(problem.v, exact(target=np.eye(2)[[0] * 3]))


@pytest.mark.parametrize(
    "terminal",
    [
        [0, 0, 1],
        [0.0, 0.0, 1.0],
        [False, False, True],
        [2],
        {2},
        "bad",
        ["Bad"],
        "0\n0\n1\n",
        "terminal\nbad\n",
        "2\n",
        "state,ends\nbad,TRUE\n",
        {"bad": 1},
    ],
    ids=repr,
)
def test_terminal_as_a_mask_or_as_states(tmp_path, terminal):
    problem = built(tmp_path, terminal=terminal, start=0, rewards=1, states=STATES)
    going_on = np.einsum("sa,sat->st", PI, P)[:2, :2]
    np.testing.assert_allclose(problem.v, [*np.linalg.solve(np.eye(2) - 0.9 * going_on, [1, 1]), 0])


def test_a_first_line_0_is_a_terminal_state_only_if_that_is_absorbing(tmp_path):
    with pytest.raises(ValueError, match="terminal is ambiguous: its first line, 0, may be the header"):
        built(tmp_path, terminal=pd.Series([2]).to_csv(index=False), start=1, rewards=1)
    absorbing = np.concatenate([[np.eye(3)[[0, 0]]], P[1:]])
    assert built(tmp_path, transitions=absorbing, terminal="0\n2\n", start=1, rewards=1).visited.tolist() == [0, 1, 0]


def test_a_mask_of_the_wrong_length_is_no_list_of_states(tmp_path):
    with pytest.raises(ValueError, match="looks like a mask, but has 4 entries for 3 states"):
        built(tmp_path, terminal=[0, 0, 0, 1], start=2, rewards=1)


CHAIN = np.array([[0.5, 0.25, 0.25], [0.5, 0.25, 0.25], [0, 0, 1]])


def chains(**given):
    return gj.Problem.from_chains(target=CHAIN, behavior=CHAIN, discount=0.5, features=np.eye(3), start=0, **given)


def test_a_reward_on_a_terminal_state_is_paid_on_entry_or_refused():
    for rewards in ([0, 0, 6], np.diag([0, 0, 6])):
        with pytest.raises(ValueError, match=r"rewards\[2.* is 6, but state 2 is terminal.*entry_rewards"):
            chains(rewards=rewards, terminal=[2])
    # v = r + 6/4 + (1/2)(3/4)v
    np.testing.assert_allclose(chains(entry_rewards=[0, 0, 6], terminal=[2]).v, [2.4, 2.4, 0])
    np.testing.assert_allclose(chains(rewards=[[0, 0, 6]] * 3, terminal=[2]).v, [2.4, 2.4, 0])
    np.testing.assert_allclose(chains(rewards=[-1] * 3, entry_rewards=[0, 0, 6], terminal=[2]).v, [0.8, 0.8, 0])


def test_the_advice_on_an_absorbing_state_that_pays_keeps_the_values():
    with pytest.raises(ValueError, match=r"absorbing state 2 pays -3 .* discounted value, -3, to its entry_rewards"):
        chains(rewards=[1, 2, -3])
    advised = chains(rewards=[1, 2, 0], terminal=[2], entry_rewards=[0, 0, -3])
    np.testing.assert_allclose(advised.v[:2], np.linalg.solve(np.eye(3) - 0.5 * CHAIN, [1, 2, -3])[:2])
    with pytest.raises(ValueError, match="If episodes end in state 2, which is absorbing, name it in terminal"):
        chains(rewards=[1, 2, 0])


@pytest.mark.parametrize("name", ["transitions", "rewards", "target", "features"])
@pytest.mark.parametrize("wrap", [np.ma.array, list])
def test_what_is_masked_never_passes_for_a_number(name, wrap):
    masked = np.ma.masked_where(ARRAYS[name] == np.max(ARRAYS[name]), ARRAYS[name])
    with pytest.raises(ValueError, match=f"{name}.* masked"):
        gj.Problem.from_mdp(**ARRAYS | {name: wrap(masked)})


@pytest.mark.parametrize(
    "rewards",
    [
        [[3, -np.inf], [1, -2], [0, -4]],
        np.ma.masked_equal(R, -1),
        "state,keep,fix\ngood,3,\nfair,1,-2\nbad,0,-4\n",
        "3,-Inf\n1,-2\n0,-4\n",
        "state,action,reward\ngood,keep,3\nfair,keep,1\nfair,fix,-2\nbad,keep,0\nbad,fix,-4\n",
    ],
    ids=["-inf", "masked", "blank", "-inf in text", "left out"],
)
def test_an_action_that_is_never_taken_needs_no_reward(tmp_path, rewards):
    behavior = np.array([[1, 0], [0.5, 0.5], [0.5, 0.5]])
    problem = built(tmp_path, rewards=rewards, behavior=behavior, target=[0, 0, 1])
    np.testing.assert_allclose(problem.v, exact(target=np.eye(2)[[0, 0, 1]]))
    with pytest.raises(ValueError, match=r"rewards.*(is -inf|masked|line 2, column 3|no number for state 'good')"):
        built(tmp_path, rewards=rewards)


@pytest.mark.parametrize(
    "target",
    [
        [0, 0, 1],
        [[0], [0], [1]],
        ["keep", "keep", "fix"],
        {"bad": "fix", "good": "keep", "fair": "keep"},
        "0\n0\n1\n",
        "keep\nkeep\nFix\n",
        "bad,fix\nfair,keep\ngood,keep\n",
        "Policy of 2027\nstate;action\ngood;0\nfair;0\nbad;1\n",
        "state,best,why\ngood,keep,it works\nfair,keep,\nbad,fix,it is broken\n",
    ],
    ids=repr,
)
def test_a_policy_as_one_action_for_each_state(tmp_path, target):
    problem = built(tmp_path, target=target, states=STATES, actions=ACTIONS)
    np.testing.assert_allclose(problem.v, exact(target=np.eye(2)[[0, 0, 1]]))


@pytest.mark.parametrize("decimals", [3, 4])
def test_rounded_probabilities_are_read_but_a_missing_one_is_not(decimals):
    chain = np.random.default_rng(decimals).dirichlet(np.ones(12), 12)
    rounded = chain.round(decimals)
    assert np.abs(rounded.sum(1) - 1).max() > 0.9 * 10.0**-decimals
    tables = {"target": rounded, "rewards": 1, "discount": 0.5, "features": np.eye(12)}
    problem = gj.Problem.from_chains(behavior=rounded, **tables)
    np.testing.assert_allclose(problem.behavior_matrix.toarray(), rounded / rounded.sum(1, keepdims=True))
    for table, lost in ((rounded, 30 * 10.0**-decimals), (chain, 10.0**-decimals)):
        with pytest.raises(ValueError, match=r"row of behavior for state \d sums to 0.9"):
            gj.Problem.from_chains(behavior=table - lost * (table == table.max()), **tables)


def test_outcomes_of_one_transition_keep_their_own_rewards(tmp_path):
    frame = listed()
    gamble = pd.concat([frame.iloc[[0, 0]].assign(probability=[0.125, 0.375], reward=[15, -1]), frame.iloc[1:]])
    problem = built(tmp_path, transitions=gamble.to_csv(index=False), rewards=None)
    np.testing.assert_allclose(problem.v, exact())
    path = gj.sample(problem, 20_000, 0)
    paid = path.rewards[(path.states[:-1] == 0) & (path.actions == 0) & (path.states[1:] == 0)]
    assert set(paid) == {15, -1}
    assert np.mean(paid == 15) == pytest.approx(0.25, abs=4 * np.sqrt(0.25 * 0.75 / len(paid)))
    numbered = gamble.assign(idoutcome=[0, 1] + [0] * (len(gamble) - 2))
    assert fingerprint(built(tmp_path, transitions=numbered, rewards=None)) == fingerprint(problem)


def test_outcomes_that_are_whole_models_are_picked_or_mixed(tmp_path):
    other = P[:, ::-1]
    models = [listed(table, states=range(3), actions=range(2)).assign(o=at) for at, table in enumerate((P, other))]
    header = ["idstatefrom", "idaction", "idstateto", "probability", "reward", "idoutcome"]
    files = {"transitions": pd.concat(models).to_csv(index=False, header=header), "rewards": None}
    with pytest.raises(ValueError, match="each of its 2 outcomes is a whole model"):
        built(tmp_path, **files)
    np.testing.assert_allclose(built(tmp_path, **files, outcome=1).v, exact(other))
    np.testing.assert_allclose(built(tmp_path, **files, outcome="mean").v, exact((P + other) / 2))


def test_a_list_may_leave_out_a_terminal_state_and_actions_that_a_state_lacks():
    rows = [("a", "go", "b", 1, -1), ("b", "go", "end", 0.5, 10), ("b", "go", "a", 0.5, 0), ("b", "quit", "end", 1, 1)]
    problem = gj.Problem.from_mdp(
        transitions=pd.DataFrame(rows, columns=["s", "a", "s'", "p", "r"]),
        target={"a": "go", "b": "go"},
        behavior={"a": {"go": 1}, "b": {"quit": 0.5, "go": 0.5}},
        features={"b": [0, 1], "a": [1, 0]},
        discount=1,
        terminal="end",
        start="a",
    )
    assert dict(zip(problem.state_names, problem.v.round(9), strict=True)) == {"a": 8, "b": 9, "end": 0}


def test_a_workbook_with_merged_cells_and_an_error(tmp_path):
    with pd.ExcelWriter(tmp_path / "book.xlsx") as book:
        stacked().to_excel(book, sheet_name="Transitions", startrow=2, startcol=1)
        by_action(R).iloc[::-1].to_excel(book, sheet_name="r")
        by_action(R).astype(object).replace(1.0, "#REF!").to_excel(book, sheet_name="broken")
    problem = built(tmp_path, transitions="book.xlsx", rewards="book.xlsx:r", states=STATES)
    np.testing.assert_allclose(problem.v, exact())
    with pytest.raises(ValueError, match=r"book.xlsx:broken: line 3, column 2: '#.*' is not a number"):
        built(tmp_path, rewards="book.xlsx:broken")


def test_other_features_are_matched_by_name_too():
    problem = gj.Problem.from_mdp(**ARRAYS, states=STATES)
    assert problem.with_features(pd.DataFrame({"x": [3, 1, 2]}, ["bad", "good", "fair"])).features.T.tolist() == [
        [1, 2, 3]
    ]


def test_states_named_by_coordinates_are_picked_by_them():
    cells = [(0, 0), (0, 1), (1, 2)]
    tables = {"transitions": listed(states=cells, rewards=0 * R), "rewards": None, "entry_rewards": {(1, 2): 1}}
    for terminal in ([(1, 2)], (1, 2), "(1,2)", [[1, 2]], {(1, 2)}):
        problem = gj.Problem.from_mdp(**ARRAYS | tables, terminal=terminal, start=(0, 1))
        assert (problem.visited.tolist(), problem.start.tolist()) == ([1, 1, 0], [0, 1, 0])
    for terminal, message in (([1, 2], "terminal is ambiguous"), ([(2, 2)], r"'\(2, 2\)' is not one of the states")):
        with pytest.raises(ValueError, match=message):
            gj.Problem.from_mdp(**ARRAYS | tables, terminal=terminal, start=0)


SQUARE = {"transitions": np.full((2, 2, 2), 0.5), "target": [0, 0], "behavior": np.full((2, 2), 0.5), "discount": 0}
FOUR = pd.DataFrame([[1, 2], [3, 4]])


@pytest.mark.parametrize(
    "rewards", ["action,0,1\n0,1,2\n1,3,4\n", FOUR.rename_axis(columns="state"), xr.DataArray(FOUR, dims=["a", "s"])]
)
def test_headings_turn_a_square_table_round(tmp_path, rewards):
    assert built(tmp_path, **SQUARE, features=np.eye(2), rewards=rewards).v.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rewards": "action,reward\n0,1\n1,5\n"}, "labelled by action alone"),
        ({"rewards": FOUR.rename_axis(columns="next_state")}, "labelled by state and next_state alone"),
        ({"rewards": xr.DataArray([0, 3], dims="next_state")}, "goes in entry_rewards"),
        (
            {
                "transitions": [scipy.sparse.csr_array(np.full((2, 2), 0.5))] * 2,
                "rewards": [FOUR.values, 2 * FOUR.values],
            },
            "rewards: its layout is ambiguous",
        ),
        ({"terminal": "state,terminal\na,no\nb,yes\n"}, "line 2, column 2: 'no' is not a number"),
        ({"features": "state,bias,broken\na,1,no\nb,1,yes\n"}, "line 2, column 3: 'no' is not a number"),
        ({"transitions": {0: {0: [(1.0, 1, 1, False)]}}}, "a dict must be"),
        ({"start": ["a", "b"]}, "start must be one state, or a distribution"),
    ],
)
def test_labels_that_say_something_else_are_refused(tmp_path, change, message):
    with pytest.raises(ValueError, match=message):
        built(tmp_path, **SQUARE | {"features": np.eye(2), "rewards": 1} | change)


def test_a_fault_in_a_frame_names_its_row():
    frame = listed().rename(columns={"state": "source", "next_state": "to"}).astype({"reward": object})
    frame.loc[3, "reward"] = "?"
    with pytest.raises(ValueError, match=r"transitions: row 4, column 5: '.' is not a number"):
        gj.Problem.from_mdp(**ARRAYS | {"transitions": frame, "rewards": None})


def test_costs_are_not_maximised():
    costs = by_action(-R).stack().rename_axis(["state", "action"]).rename("cost")
    with pytest.raises(ValueError, match="column of costs"):
        gj.ControlProblem(transitions=P, rewards=costs)
    np.testing.assert_allclose(gj.ControlProblem(transitions=P, rewards=-costs.rename("reward")).rewards, R)


def test_transitions_as_dicts_records_and_r_writes_them(tmp_path):
    frame = listed(states=["01", "02", "03"]).drop(columns="reward")
    flat = frame.set_index(["state", "action", "next_state"]).probability.to_dict()
    nested = {}
    for (state, action, following), chance in flat.items():
        nested.setdefault(state, {}).setdefault(action, {})[following] = chance
    from_r = frame.set_axis(frame.index + 1).to_csv(sep=" ", index_label=False, quoting=2)
    for transitions in (flat, nested, frame.to_dict("records"), from_r):
        problem = built(tmp_path, transitions=transitions, start="02", features="State No,f\n3,30\n1,10\n2,20\n")
        np.testing.assert_allclose(problem.v, exact())
        assert (problem.start.tolist(), problem.features.T.tolist()) == ([0, 1, 0], [[10, 20, 30]])


def test_numbered_dicts_may_leave_out_a_terminal_state(tmp_path):
    moves = {1: {"go": {2: 1}}, 2: {"go": {3: 1}}}
    policy = {1: "go", 2: "go"}
    problem = built(tmp_path, transitions=moves, target=policy, behavior=policy, rewards=1, terminal="3", start="1")
    assert problem.v.tolist() == [1.9, 1, 0]


def random_case(seed):
    rng = np.random.default_rng(seed)
    size = int(rng.integers(2, 6))
    choices = size if seed % 2 else int(rng.integers(2, 5))
    transitions = rng.dirichlet(np.ones(size), (size, choices)) * (rng.random((size, choices, size)) < 0.7)
    transitions[np.arange(size), :, (np.arange(size) + 1) % size] += 0.1
    transitions /= transitions.sum(2, keepdims=True)
    words = rng.permutation(["low", "high", "Ärger", "no. 7", "idle", "wet; cold", "x,y", "north", "A", "up", "b"])
    numbers = (np.arange(1, size + 1), np.arange(1, choices + 1))
    states, actions = numbers if seed % 3 == 2 else (words[:size], words[size : size + choices])
    rewards = rng.normal(size=transitions.shape)
    return rng, transitions, rewards, rng.dirichlet(np.ones(choices), size), states.tolist(), actions.tolist()


def shuffled(frame, rng):
    return frame.iloc[rng.permutation(len(frame)), rng.permutation(frame.shape[1])]


def saved(frame, path, rng):
    """In one of the formats that have labels."""
    frame = shuffled(frame.reset_index() if frame.index.names[0] else frame, rng)
    if (kind := rng.integers(5)) == 0:
        return frame
    if kind == 1:
        frame.to_excel(path.with_suffix(".xlsx"), index=False)
        return path.with_suffix(".xlsx")
    options = [{}, {"sep": "\t"}, {"sep": ";", "decimal": ","}][kind - 2]
    path.with_suffix(".csv").write_text(frame.to_csv(index=False, **options), encoding="utf-8")
    return path.with_suffix(".csv")


@pytest.mark.parametrize("seed", range(24))
def test_a_random_mdp_with_shuffled_names_reads_back(tmp_path, seed):
    rng, transitions, rewards, target, states, actions = random_case(seed)
    right = dict(zip(map(str, states), exact(transitions, rewards, target), strict=True))
    coords = {"state": states, "action": actions, "next_state": states}
    long = listed(transitions, rewards, states, actions)
    forms = [
        {"transitions": long},
        {"transitions": long.drop(columns="reward"), "rewards": long.drop(columns="probability")},
        {"transitions": stacked(transitions, states, actions), "rewards": stacked(rewards, states, actions)},
        {
            "transitions": xr.DataArray(transitions, coords).transpose("next_state", "state", "action")[::-1],
            "rewards": by_action((transitions * rewards).sum(2), states, actions),
        },
    ]
    for form in forms:
        form["target"] = form["behavior"] = by_action(target, states, actions)
        form["features"] = by_action(1 + np.arange(len(states))[:, None], states, ["rank"])
        files = {
            name: saved(table, tmp_path / name, rng) if isinstance(table, pd.DataFrame) else table
            for name, table in form.items()
        }
        problem = gj.Problem.from_mdp(**read_tables(**files), discount=0.9)
        assert dict(zip(problem.state_names, problem.v, strict=True)) == pytest.approx(right)
        assert [str(states[int(rank) - 1]) for rank in problem.features[:, 0]] == list(problem.state_names)


def unlabelled_files(folder, name, table):
    """Each with its layout, and whether the file could be read in another."""
    size, choices, _ = table.shape
    for layout, axes in {"state-first": (0, 1, 2), "action-first": (1, 0, 2), "action-last": (0, 2, 1)}.items():
        turned = table.transpose(axes)
        np.save(folder / f"{name}.npy", turned)
        scipy.io.savemat(folder / f"{name}.mat", {"T": turned})
        yield from ((f"{name}{suffix}", layout, size == choices) for suffix in (".npy", ".mat"))
        if layout != "action-last":
            rows = turned.reshape(-1, size)
            np.savetxt(folder / f"{name}.txt", rows)
            pd.DataFrame(rows).to_csv(folder / f"{name}.csv")
            scipy.sparse.save_npz(folder / f"{name}.npz", scipy.sparse.csr_array(rows))
            yield from ((f"{name}{suffix}", layout, True) for suffix in (".txt", ".csv", ".npz"))
    cells = np.empty(choices, object)
    cells[:] = [scipy.sparse.csc_array(table[:, action]) for action in range(choices)]
    scipy.io.savemat(folder / f"{name}.mat", {"T": cells})
    yield f"{name}.mat", "action-last", False


@pytest.mark.parametrize("seed", range(12))
def test_a_random_mdp_in_any_layout_reads_back_or_the_ambiguity_is_named(tmp_path, seed):
    _, transitions, rewards, target, *_ = random_case(seed)
    right = exact(transitions, rewards, target)
    others = {"target": target, "behavior": target, "features": np.eye(len(target))}
    pairs = zip(unlabelled_files(tmp_path, "p", transitions), unlabelled_files(tmp_path, "r", rewards), strict=True)
    for (p, layout, is_ambiguous), (r, *_) in pairs:
        np.testing.assert_allclose(built(tmp_path, transitions=p, rewards=r, layout=layout, **others).v, right)
        if is_ambiguous:
            with pytest.raises(ValueError, match=f'layout is ambiguous.*layout="{layout}"'):
                built(tmp_path, transitions=p, rewards=r, **others)
        else:
            np.testing.assert_allclose(built(tmp_path, transitions=p, rewards=r, **others).v, right)


def frame_of(text):
    return pd.read_csv(io.StringIO(text), dtype=str)


VARIANTS = {
    "semicolons and decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "tabs": lambda text: text.replace(",", "\t"),
    "spaces": lambda text: text.replace(",", "  "),
    "upper case": str.upper,
    "columns reversed": lambda text: frame_of(text).iloc[:, ::-1].to_csv(index=False),
    "a title": lambda text: f"A machine, 2027\n\n{text}",
    "a padded title": lambda text: f"State of the machine,,\n,,\n{text}",
    "blank rows": lambda text: text.replace("\n", "\n\n,,\n"),
    "an index": lambda text: frame_of(text).to_csv(),
    "notes first": lambda text: "".join(f"remark {'x' * at},{line}\n" for at, line in enumerate(text.splitlines())),
    "quotes": lambda text: frame_of(text).to_csv(index=False, quoting=1),
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("name", ["transitions", "target", "behavior", "rewards", "features"])
def test_ordinary_variants_of_the_example_are_the_same_problem(tmp_path, name, variant):
    path = shutil.copytree(EXAMPLE, tmp_path / "example") / f"{name}.csv"
    path.write_text(VARIANTS[variant](path.read_text()))
    problem = study_file.read(path.with_name("study.toml")).problem
    if (name, variant) == ("features", "columns reversed"):
        problem = problem.with_features(problem.features[:, ::-1])
    assert fingerprint(problem) == fingerprint(study_file.read(EXAMPLE / "study.toml").problem)


def test_a_study_names_its_states_and_its_copy_runs_again(tmp_path):
    listed(rewards=R * [[1], [1], [0]]).to_excel(tmp_path / "mdp.xlsx", sheet_name="moves", index=False)
    (tmp_path / "study.toml").write_text(
        '[problem]\ntransitions = "mdp.xlsx:moves"\ntarget = { good = "keep", fair = "fix" }\n'
        "behavior = [[0.5, 0.5], [0.5, 0.5], [0, 0]]\nfeatures = [[1, 0], [0, 1], [0, 0]]\ndiscount = 0.9\n"
        'start = "good"\nterminal = ["bad"]\n[algorithms]\nLSTD = {}\n[run]\nsteps = 4000\nseeds = 16\n'
    )
    for study in (tmp_path / "study.toml", tmp_path / "out/study.toml"):
        assert not cli.main(["run", str(study), "--out", str(tmp_path / "out")])
    theta = gj.load(tmp_path / "out").final_theta[..., :2].squeeze()
    errors = theta.mean("seed") - exact(target=np.eye(2)[[0, 1, 1]])[:2]
    assert (np.abs(errors) < 4 * theta.std("seed", ddof=1) / 4).all()
