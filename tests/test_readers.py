"""Tables as people save them give the same problem as the arrays, or a message that names the cause."""

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse

from gtdjax.problems import read_tables

P = np.array([[0.5, 0.25, 0.25], [0.125, 0.75, 0.125], [0, 1, 0]])
CLEAN = "0.5,0.25,0.25\n0.125,0.75,0.125\n0,1,0\n"
ENTRIES = list(enumerate(np.argwhere(P)))
SPACED = CLEAN.replace(",", " ").splitlines()
MDP = np.random.default_rng(0).dirichlet(np.ones(3), (3, 2))


def read(tmp_path, text, name="behavior", **others):
    (tmp_path / "table.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    known = {} if name in ("behavior", "transitions") else {"behavior": P}
    table = read_tables(tmp_path, **known | others | {name: "table.csv"})[name]
    return table.toarray() if scipy.sparse.issparse(table) else table


SPELLINGS = {
    "clean": CLEAN,
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r").strip(),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": '"0,5","0,25","0,25"\n"0,125","0,75","0,125"\n0,1,0',
    "tabs": CLEAN.replace(",", "\t"),
    "aligned": "   5.0e-01   2.5e-01   2.5e-01\n  1.25E-01   7.5e-01  1.25e-01\n   0   1   0\n",
    "spaces and decimal commas": CLEAN.replace(",", " ").replace(".", ","),
    "padded": CLEAN.replace(",", " , "),
    "blank rows": "\n" + CLEAN.replace("\n", "\n,,\n\n"),
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.split()),
    "title": "Behaviour chain, 2027\n\nLeft,Middle,Right\n" + CLEAN,
    "comment": "# made by numpy\n" + CLEAN,
    "excel hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "pandas": pd.DataFrame(P).to_csv(),
    "pandas without index": pd.DataFrame(P).to_csv(index=False),
    "pandas with names": pd.DataFrame(P, list("abc"), list("abc")).to_csv(),
    "index named state": "State,0,1,2\n" + "".join(f"{i},{line}\n" for i, line in enumerate(CLEAN.split())),
    "r": '"","V1","V2","V3"\n' + "".join(f'"{i}",{line}\n' for i, line in enumerate(CLEAN.split(), 1)),
    "fractions and percentages": "1/2,25%,1/4\n12.5%,3/4,1/8\n0,100%,0\n",
    "rows and columns in other orders": ",c,a,b\na,0.25,0.5,0.25\nb,0.125,0.125,0.75\nc,0,0,1\n",
    "numbered rows out of order": "state,0,1,2\n2,0,1,0\n0,0.5,0.25,0.25\n1,0.125,0.75,0.125\n",
    "names within words": "from,P(b),P(a),P(c)\na,0.25,0.5,0.25\nb,0.75,0.125,0.125\nc,1,0,0\n",
    "names that differ by case": ",aa,AA,Aa\nAA,0.25,0.5,0.25\nAa,0.125,0.125,0.75\naa,0,0,1\n",
    "a header in a comment": "# c,a,b\na,0.25,0.5,0.25\nb,0.125,0.125,0.75\nc,0,0,1\n",
    "r without a corner": '"V1" "V2" "V3"\n' + "".join(f'"{i}" {x}\n' for i, x in enumerate(SPACED, 1)),
    "blanks for zeros": CLEAN.replace("0,1,0", ",1,"),
    "notes": 'a,why,b,c,notes\n0.5,,0.25,0.25,"see 2; or 3"\n0.125,a guess,0.75,0.125,2\n0,,1,0\n',
    "a note of two lines": 'notes,a,b,c\n"one\ntwo",0.5,0.25,0.25\n,0.125,0.75,0.125\n,0,1,0\n',
    "a list in mixed case": "from,to,p\n" + "".join(f"{'aAabBbc'[i]},{'abc'[t]},{P[s, t]}\n" for i, (s, t) in ENTRIES),
    "a list whose case counts": "from,to,p\n" + "".join(f"{'aAb'[s]},{'aAb'[t]},{P[s, t]}\n" for _, (s, t) in ENTRIES),
    "a footnote": CLEAN + "\nSource: the survey of 2026\n",
    "list from 1": "from,to,p\n" + "".join(f"{s + 1},{t + 1},{P[s, t]}\n" for s, t in np.argwhere(P)),
    "list": "State,Next state,Prob\n" + "".join(f"{s},{t},{P[s, t]}\n" for s, t in np.argwhere(P)[::-1]),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_matrix_in_any_spelling(tmp_path, spelling):
    np.testing.assert_array_equal(read(tmp_path, SPELLINGS[spelling]), P)


@pytest.mark.parametrize(
    "text",
    [
        "1\n-2.5\n0.05\n",
        "1,\N{MINUS SIGN}2.5,0.05",
        "reward\n1\n-2,5\n0,05\n",
        "0,1,2\n1,-2.5,0.05\n",
        "state,r\n2,0.05\n0,1\n1,-2.5",
        pd.Series([1, -2.5, 0.05]).to_csv(),
        pd.Series([1, -2.5, 0.05]).to_csv(index=False),
    ],
)
def test_a_vector_in_any_spelling(tmp_path, text):
    assert read(tmp_path, text, "rewards").tolist() == [1, -2.5, 0.05]


def test_a_header_0_1_is_told_from_a_row_by_the_number_of_states(tmp_path):
    policy = [[0, 1], [1, 0], [0, 1]]
    for text in (pd.DataFrame(policy).to_csv(index=False), pd.DataFrame(policy).to_csv(index=False, header=False)):
        assert read(tmp_path, text, "target", transitions=MDP).tolist() == policy


def test_transitions_as_stacked_rows_or_as_a_list_with_rewards(tmp_path):
    for header in (False, True):
        text = pd.DataFrame(MDP.reshape(6, 3)).to_csv(index=False, header=header)
        np.testing.assert_array_equal(read(tmp_path, text, "transitions", layout="state-first"), MDP)
    rows = [(*index, MDP[index], sum(index)) for index in np.ndindex(MDP.shape)]
    text = pd.DataFrame(rows, columns=["state", "action", "next_state", "probability", "reward"]).to_csv()
    np.testing.assert_array_equal(read(tmp_path, text, "transitions"), MDP)
    assert read_tables(tmp_path, transitions="table.csv")["rewards"].toarray()[2, 1, 2] == 5


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("behavior", "", "no rows of numbers"),
        ("features", "state,a,b\nlow,1,n/a\nmid,1,2\nhigh,1,3", "line 2, column 3: 'n/a' is not a number"),
        ("features", "low,1,1\nmid,1,2\nhigh,1,3\nTotal,3,6", "line 4 is a total"),
        ("behavior", CLEAN.replace("0.75", "x"), "line 2, column 2: 'x' is not a number"),
        ("behavior", CLEAN.replace("0.5", "n/a"), "line 1, column 1: 'n/a' is not a number"),
        ("behavior", CLEAN.replace("0.75", ""), "line 2, column 2: '' is not a number"),
        ("behavior", CLEAN + "0.5,0.5\n", "line 4 has 2 values, but line 1 has 3"),
        ("behavior", CLEAN.encode("utf-16"), "not UTF-8"),
        ("behavior", ",a,b\nb,0.5,0.5\nc,1,0", "'a' is not one of the states"),
        ("behavior", "state,next_state,p,cost\n0,0,1,2", "a list has the columns state, next_state, probability"),
        ("behavior", "state,next_state,p,r\n0,0,0.5,1\n0,1,0.5,", "line 3, column 4: '' is not a number"),
        ("behavior", "state,next_state,p\n0,0,0.5\n#REF!,1,0.5", "line 3, column 1: .*#REF!"),
        ("behavior", "#REF!,#REF!,#REF!\n" + CLEAN, "line 1, column 1: '#REF!' is not a number"),
        ("behavior", CLEAN.replace("0.125,0.75,0.125", "#N/A,#N/A,#N/A"), "line 2, column 1: '#N/A' is not a number"),
        ("features", "1,5\n2,\n3,7", "line 2, column 2: '' is not a number"),
        ("features", "a,b\n1,#DIV/0!\n2,#DIV/0!\n3,#DIV/0!", "line 2, column 2: '#DIV/0!' is not a number"),
        ("features", "a,b\n1,5 kg\n2,6 kg\n3,7 kg", "line 2, column 2: '5 kg' is not a number"),
        ("features", "a,b\n1,none\n2,none\n3,7", "column 2: 'none' is not a number"),
        ("rewards", "1,5\n2,25\n3,75", "may be two numbers, or one with a decimal comma"),
        ("rewards", "1,500;2\n3;4\n5;6", "may mark decimals or thousands"),
        ("rewards", "state,r\n2,0.5\n0,1\n2,2", "line 4 is a second row for state '2'"),
        ("features", "0,0.5\n1,0.25\n2,1.5", "may be an index or data"),
    ],
)
def test_an_ambiguous_or_broken_file_is_named_with_its_cause(tmp_path, name, text, message):
    with pytest.raises(ValueError, match=f"{name}: .*table.csv.*{message}"):
        read(tmp_path, text, name)


def test_binary_files_as_numpy_scipy_and_matlab_save_them(tmp_path):
    np.save(tmp_path / "p.npy", MDP.transpose(1, 0, 2))
    np.savez(tmp_path / "all.npz", Transitions=MDP, other=P)
    scipy.sparse.save_npz(tmp_path / "sparse.npz", scipy.sparse.csr_array(MDP.reshape(6, 3)))
    cells = np.empty(2, object)
    cells[:] = [scipy.sparse.csc_matrix(MDP[:, action]) for action in range(2)]
    scipy.io.savemat(
        tmp_path / "old.MAT",
        {"P": MDP.transpose(0, 2, 1), "cells": cells, "r": [1, 2, 3], "gamma": 0.9},
        appendmat=False,
    )
    with h5py.File(tmp_path / "new.mat", "w", userblock_size=512) as file:
        file["P"] = MDP.T
    for source in ("p.npy", "all.npz", "sparse.npz", "old.MAT:P", "old.MAT:cells", "new.mat"):
        stated = {"layout": "state-first"} if source == "sparse.npz" else {}
        tables = read_tables(tmp_path, transitions=source, rewards="old.MAT:r", discount="old.MAT:gamma", **stated)
        found = tables["transitions"]
        np.testing.assert_array_equal(found.toarray().reshape(3, 2, 3) if scipy.sparse.issparse(found) else found, MDP)
        assert tables["rewards"].tolist() == [1, 2, 3] and tables["discount"] == 0.9
    with pytest.raises(ValueError, match=r"no array 'target'; add :NAME .* Transitions, other"):
        read_tables(tmp_path, target="all.npz")


def test_pickles_are_refused(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}, []], object))
    with pytest.raises(ValueError, match="never unpickled"):
        read_tables(tmp_path, rewards="objects.npy")
