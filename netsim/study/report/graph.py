"""Who trusts whom at the end."""

from collections.abc import Iterator

import numpy as np
lazy import networkx as nx
lazy from scipy.sparse import csgraph, csr_array

from netsim.study.report.comparison import read
from netsim.study.report.sheet import Sheet
from netsim.study.report.styles import MOST_PANELS, Panels, Style

_MOST_NODES = 80
_VERDICTS = {  # by whether the sender attacks and whether it is trusted, with the mistakes drawn last
    (True, False): ("attacker, distrusted", Style("#c8c8c8")),
    (False, True): ("honest, trusted", Style("#4477aa")),
    (False, False): ("honest, distrusted", Style("#ccbb44")),
    (True, True): ("attacker, trusted", Style("#cc3311")),
}
_ROLES = {
    "honest": Style("#4477aa", "none", "o"),
    "attacker": Style("#222222", "none", "^"),
    "master": Style("#332288", "none", "s"),
}


def trust_graph(panels: Panels) -> Iterator[Sheet]:
    series, where = panels.middle
    judging = [row for row in series if "t_f" in row.entry["metrics"]][:MOST_PANELS]
    roles = {row: nodes["role"] for row, nodes in read(judging, "nodes", ["role"], first=True)}
    graphs = {}
    for row, beliefs in read(judging, "trust", ["receiver", "sender", "trusted"], first=True):
        kept = _sample(len(roles[row]), beliefs["receiver"], beliefs["sender"])
        shown = kept[beliefs["receiver"]] & kept[beliefs["sender"]]
        graphs[row] = kept, np.stack([beliefs["receiver"], beliefs["sender"]], 1)[shown], beliefs["trusted"][shown]
    if not graphs:
        return
    caption = "Trust at the end of the first repetition. The half of an edge that touches a node shows how that node"
    caption += f" judges the other, or the whole edge if only one of them judges.{where}"
    caption += f" Up to {_MOST_NODES} nodes are shown." * any(not kept.all() for kept, *_ in graphs.values())
    present = {*set(roles[row]) for row in graphs}
    legend = dict(_VERDICTS.values()) | {role: style for role, style in _ROLES.items() if role in present}
    side = {1: 3.4, 2: 2.6, 4: 2.6}.get(len(graphs), 2.1)
    titles = [series[row].label * (series[row].label != "default") for row in graphs]
    sheet = Sheet("trust_graph", caption, titles, legend, size=(side, side), right=0.1, framed=False)
    for axes, (row, (kept, pairs, trusted)) in zip(sheet.axes, graphs.items(), strict=True):
        places = _layout(roles[row], kept, pairs)
        lines, hostile = places[pairs], roles[row][pairs[:, 1]] == "attacker"
        mutual = np.isin(pairs @ [len(kept), 1], pairs @ [1, len(kept)])
        lines[mutual, 1] = lines[mutual].mean(1)
        thickness = float(np.clip(7 / np.sqrt(len(pairs) + 1), 0.2, 1.2))
        for (attacks, trusts), (_, style) in _VERDICTS.items():
            chosen = lines[(hostile == attacks) & (trusted == trusts)]
            rare = attacks == trusts and len(chosen) < len(lines) / 10
            x, y = np.pad(chosen, ((0, 0), (0, 1), (0, 0)), constant_values=np.nan).reshape(-1, 2).T  # one path
            axes.plot(x, y, color=style.colour, linewidth=1.4 if rare else thickness, snap=False)
        for role, style in _ROLES.items():
            x, y = places[kept & (roles[row] == role)].T
            axes.plot(
                x, y, style.marker, color=style.colour, markersize=5.5, markeredgecolor="white", markeredgewidth=0.4
            )
        axes.set(xlim=(-1.08, 1.08), ylim=(-1.08, 1.08))
    yield sheet


def _sample(size: int, receivers: np.ndarray, senders: np.ndarray) -> np.ndarray:
    """Which nodes to draw: an even sample, or one node's surroundings where that would have few edges."""
    kept = np.zeros(size, bool)
    kept[np.linspace(0, size - 1, _MOST_NODES).round().astype(int)] = True  # a master comes last
    if not kept.all() and (kept[receivers] & kept[senders]).sum() < _MOST_NODES - 1:
        graph = csr_array((np.ones(len(senders)), (receivers.astype(np.int32), senders.astype(np.int32))), (size, size))
        kept[:] = False
        kept[csgraph.breadth_first_order(graph, receivers[0], False, False)[:_MOST_NODES]] = True
    return kept


def _layout(roles: np.ndarray, kept: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """A circle for a dense graph or a star, and otherwise springs."""
    places = np.zeros((len(roles), 2))
    around = np.flatnonzero(kept & (roles != "master"))
    around = around[np.argsort(roles[around] == "attacker", kind="stable")]
    angles = np.linspace(0, 2 * np.pi, len(around), endpoint=False)
    places[around] = np.stack([-np.sin(angles), np.cos(angles)], 1)
    if "master" not in roles and 0 < len(pairs) < 0.3 * len(set(pairs[:, 0])) * len(around):
        graph = nx.Graph(pairs.tolist())
        for node, place in nx.spring_layout(graph, seed=0).items():
            places[node] = place
    return places
