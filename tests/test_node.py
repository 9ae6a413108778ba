"""The calls of a node on the event engine, with virtual times worked out by hand."""

from math import inf
from typing import Any, ClassVar, Literal

import networkx as nx
import pytest
import torch

from netsim.core import draws
from netsim.core.errors import RunError
from netsim.kernel.protocol import Protocol
from netsim.kernel.wire import Blob
from netsim.protocols.local import LocalTraining
from tests.simulating import assert_balanced, run
from tests.small_runs import scenario

KB = Blob(1000)


class Script(Protocol):
    """Each node lives its own function."""

    kind: Literal["test_script"] = "test_script"
    lives: Any = ()

    learns: ClassVar[bool] = False

    async def run(self, node):
        node.record(f"log {node.id}", await self.lives[node.id](node))


def play(*lives, **table):
    """What each life returned, and the result. By default a kB takes 1 s to leave and 2 s more to arrive."""
    table["link"] = {"latency": "2 s", "bandwidth": "8 kbit/s"} | table.get("link", {})
    result = run(**{"topology": {"nodes": len(lives)}, "protocol": Script(lives=lives)} | table)
    assert_balanced(result)
    return [result.metrics.get(f"log {node}") for node in range(len(lives))], result


def sends(*messages, **options):
    """Each is (time, receiver, bytes)."""

    async def life(node):
        for time, receiver, size in messages:
            await node.sleep(until=time)
            node.send(receiver, Blob(size), **options)
        await node.flush()
        return node.now

    return life


def listens(timeout=100):
    """Gives (time, sender) for each arrival."""

    async def life(node):
        heard = []
        while message := await node.recv(timeout):
            heard.append((node.now, message.sender))
        return heard

    return life


def serves(seconds):
    async def life(node):
        while request := await node.recv(100):
            await node.work(seconds * 1e9)
            node.reply(request, KB)

    return life


def asks(nodes, **options):
    async def life(node):
        replies = await node.ask(nodes, KB, **options)
        return node.now, [reply.sender for reply in replies]

    return life


def fates(result):
    return [result.metrics[f"messages_{fate}"] for fate in ("delivered", "dropped", "in_flight")]


@pytest.mark.parametrize(("overhead", "left"), [(0, 1.0), ("500 kB", 1.5)])
def test_a_megabyte_over_eight_megabits_takes_a_second_plus_latency(overhead, left):
    link = {"latency": "250 ms", "bandwidth": "8 Mbit/s", "overhead": overhead}
    logs, result = play(sends((0, 1, 10**6)), listens(), link=link)
    assert logs == [left, [(left + 0.25, 0)]]
    assert result.tables["nodes"]["bytes_received"].tolist() == [0, left * 10**6]


def test_a_broadcast_reaches_the_neighbours_over_their_own_links():
    async def shout(node):
        node.broadcast(KB)

    link = {"latency": {"default": "2 s", "1-2": "5 s"}}
    logs, _ = play(listens(), shout, listens(), listens(), topology={"kind": "line", "nodes": 4}, link=link)
    assert logs == [[(3, 1)], None, [(6, 1)], []]


def test_transfers_share_a_link_but_not_its_two_directions():
    async def both(node):
        node.send(0, KB)
        return await listens()(node)

    # The first has 1 kB left at 1 s. Both then run at half rate until the second's 500 B are out, at 2 s.
    logs, _ = play(sends((0, 1, 2000), (1, 1, 500)), both)
    assert logs == [2.5, [(4, 0), (4.5, 0)]]


def test_transfers_share_an_uplink_and_a_downlink():
    logs, _ = play(sends((0, 1, 1000), (0, 2, 3000)), listens(), listens(), nodes={"uplink": "8 kbit/s"})
    assert logs == [4, [(4, 0)], [(6, 0)]]
    logs, _ = play(listens(), sends((0, 0, 1000)), sends((0, 0, 3000)), nodes={"downlink": "8 kbit/s"})
    assert logs == [[(4, 1), (6, 2)], 2, 4]


def test_a_message_takes_the_quickest_path_at_the_rate_of_its_narrowest_link():
    link = {"latency": {"default": "2 s", "0-1": "3 s"}, "bandwidth": {"default": "8 kbit/s", "2-3": "2 kbit/s"}}
    logs, result = play(sends((0, 2, 1000)), listens(), listens(), listens(), topology=nx.cycle_graph(4), link=link)
    assert logs == [4, [], [(8, 0)], []]
    links = result.tables["links"]
    assert sorted(zip(links["src"], links["dst"], links["bytes"], strict=True)) == [(0, 3, 1000), (3, 2, 1000)]
    assert result.metrics["bytes_sent"] == 1000


def test_paths_that_meet_share_their_common_link():
    logs, _ = play(sends((0, 2, 1000)), sends((0, 2, 1000)), listens(), topology={"kind": "line", "nodes": 3})
    assert logs[2] == [(4, 1), (6, 0)]


@pytest.mark.parametrize(
    ("timeout", "expected"), [(0, (0, False)), (2.5, (2.5, False)), (3, (3, True)), (9, (3, True))]
)
def test_a_timeout_ends_a_wait_but_not_before_a_message_of_the_same_instant(timeout, expected):
    async def wait(node):
        return (node.now, True) if await node.recv(timeout) else (node.now, False)

    assert play(sends((0, 1, 1000)), wait)[0][1] == expected


def test_messages_wait_in_order_of_arrival_while_a_node_is_busy():
    async def busy(node):
        await node.work(4e9)
        return [message.sender for message in node.received()], (await node.recv()).sender, node.now

    logs, _ = play(busy, sends((0.5, 0, 1000)), sends((0, 0, 1000)), sends((2, 0, 1000)))
    assert logs[0] == ([2, 1], 3, 5)


def test_each_second_of_a_node_is_compute_transfer_or_wait():
    async def life(node):
        await node.compute(None, None, flops=6e9)
        await node.sleep(2)
        await node.sleep(until=1)
        node.send(1, KB)
        await node.flush()

    async def receive(node):
        await node.recv()

    nodes = play(life, receive, nodes={"speed": ["2 GFLOP/s", "1 GFLOP/s"]})[1].tables["nodes"]
    spent = [nodes[name].tolist() for name in ("clock_s", "compute_s", "transfer_s", "wait_s")]
    assert spent == [[6, 8], [3, 0], [1, 3], [2, 5]]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (15, [1, 2, 3])),
        ({"quorum": 2}, (10, [2, 3])),
        ({"deadline": 10}, (10, [2, 3])),
        ({"deadline": 8, "quorum": 2}, (8, [3])),
        ({"deadline": 1}, (1, [])),
    ],
)
def test_asking_ends_at_the_last_answer_the_quorum_or_the_deadline(options, expected):
    assert play(asks([1, 2, 3], **options), serves(9), serves(4), serves(1))[0][0] == expected


def test_a_request_is_answered_once_by_its_reply_or_by_a_notice():
    async def life(node):
        node.request(1, KB, deadline=8)
        node.request(2, KB, deadline=8)
        heard = []
        while message := await node.recv(50):
            heard.append((node.now, message.sender, message.ok))
        return heard

    logs, result = play(life, serves(1), serves(5))
    assert logs[0] == [(7, 1, True), (8, 2, False)]
    assert result.metrics["wasted_flops"] == 5e9


def test_plain_loss_is_silent_and_a_stall_names_who_waits_for_whom():
    async def forever(node):
        await node.recv()

    with pytest.raises(RunError, match=r"at 3 s:\n  node 0 waits in round 1 for node 1\n  node 1 waits for any"):
        play(asks([1]), forever, link={"loss": 1.0})


@pytest.mark.parametrize("by_link", [True, False])
def test_each_repeat_costs_the_message_and_a_round_trip(by_link):
    count, link = 400, {"loss": 0.5, "reliable": by_link}
    messages = [(1000 * number, 1, 1000) for number in range(count)]
    logs, result = play(sends(*messages, reliable=not by_link), listens(2000), link=link)
    repeats = [(time % 1000 - 3) / (1 + 4) for time, _ in logs[1]]
    assert len(repeats) == count and all(each.is_integer() for each in repeats)
    assert result.metrics["bytes_sent"] == 1000 * (count + sum(repeats))
    assert sum(repeats) / count == pytest.approx(1, abs=3 * (2 / count) ** 0.5)  # geometric, with variance 2


@pytest.mark.parametrize("at", [0.5, 2.5])
def test_a_link_that_vanishes_drops_the_transfer_and_tells_whoever_asked(at):
    logs, result = play(asks([1]), serves(0), faults={"partition": {"nodes": [1], "at": f"{at} s", "repair": "2.9 s"}})
    assert logs[0] == (at, []) and fates(result) == [0, 1, 0]


@pytest.mark.parametrize("at", [0.5, 1, 1.5])
def test_a_cut_transfer_leaves_its_bandwidth_to_the_others(at):
    table = {"nodes": {"uplink": "8 kbit/s"}, "faults": {"partition": {"nodes": [1], "at": f"{at} s"}}}
    logs, _ = play(sends((0, 1, 1000), (0, 2, 1000)), listens(), listens(), **table)
    assert logs == [1 + at / 2, [], [(3 + at / 2, 0)]]


def test_a_message_goes_round_a_link_that_is_down_and_is_not_sent_without_a_path():
    dynamics = {"kind": "schedule", "period": "10 s", "graphs": [[[0, 2], [2, 1]], [], [[0, 1]]]}
    logs, result = play(sends((0, 1, 1000), (10, 1, 1000), (20, 1, 1000)), listens(), listens(), dynamics=dynamics)
    assert logs[1] == [(5, 0), (23, 0)] and fates(result) == [2, 0, 0]


def test_a_crash_pauses_work():
    async def life(node):
        await node.work(5e9)
        return node.now

    logs, result = play(life, life, faults={"crash": {"nodes": [1], "at": "2 s", "recover": "10 s"}})
    assert logs == [5, 13]
    assert result.tables["nodes"]["compute_s"].tolist() == [5, 5]
    assert result.tables["nodes"]["offline_s"].tolist() == [0, 8]


@pytest.mark.parametrize("recover", [{}, {"recover": "6 s"}])
def test_a_crash_voids_the_request_that_a_node_held(recover):
    logs, result = play(asks([1, 2]), serves(4), serves(4), faults={"crash": {"nodes": [1], "at": "5 s"} | recover})
    assert logs[0] == (10, [2]) and fates(result) == [3, 0, 0]


def test_a_message_under_way_at_the_end_is_in_flight():
    _, result = play(sends((0, 1, 1000), (5, 1, 1000)), listens(inf), stop={"time": "7 s"})
    assert fates(result) == [1, 0, 1] and result.metrics["virtual_time_s"] == 7


@pytest.mark.parametrize("receiver", [0, 2, -1])
def test_a_message_needs_another_node(receiver):
    with pytest.raises(RunError, match="node 0 cannot send to"):
        play(sends((0, receiver, 1)), listens())


class Scribble(LocalTraining):
    """Node 0 changes a tensor after sending it, and node 1 changes what it has read."""

    kind: Literal["test_scribble"] = "test_scribble"

    async def run(self, node):
        if node.id == 0:
            node.broadcast(mine := torch.ones(10))
            mine.zero_()
        else:
            model = (await node.recv()).payload
            (await node.value(model)).add_(1)
            node.record(f"sum {node.id}", float((await node.value(model)).sum()))


def test_neither_sender_nor_receiver_can_change_a_message():
    metrics = run(**scenario("gossip", (2, 2, 2)) | {"protocol": Scribble()}).metrics
    assert metrics["sum 1"] == metrics["sum 2"] == 10


@pytest.mark.parametrize(
    ("count", "timeout", "expected"),
    [(2, inf, (8, [1, 2])), (1, inf, (3, [1])), (3, 9, (9, [1, 2])), (2, 8, (8, [1, 2])), (0, inf, (0, []))],
)
def test_gather_wakes_at_its_count_or_its_timeout(count, timeout, expected):
    async def life(node):
        senders = [message.sender for message in await node.gather(count, timeout)]
        return node.now, senders

    logs, _ = play(life, sends((0, 0, 1000)), sends((5, 0, 1000)))
    assert logs[0] == expected


def test_a_limit_that_has_passed_ends_a_wait_at_once():
    async def late(node):
        await node.sleep(5)
        times = [await node.recv(-2) or node.now, await node.ask([1], KB, deadline=-2) or node.now]
        node.request(1, KB, deadline=-2)
        return [*times, (await node.recv()).ok or node.now]

    assert play(late, listens())[0][0] == [5, 5, 5]


def test_an_endless_sleep_is_a_stall_and_not_an_endless_time():
    with pytest.raises(RunError, match="stalled at 0"):
        play(lambda node: node.sleep(inf), sends())


@pytest.mark.parametrize("flops", [-1, inf, float("nan")])
def test_work_takes_a_finite_time_forwards(flops):
    with pytest.raises(RunError, match=f"node 0 cannot work for {flops} FLOPs"):
        play(lambda node: node.work(flops), listens())


def test_a_payload_needs_a_size():
    async def chatty(node):
        node.send(1, "hello")

    with pytest.raises(RunError, match="node 0 sent a str, which has no size"):
        play(chatty, listens())


@pytest.mark.parametrize("shape", ["complete", "ring"])
def test_a_peer_never_chooses_itself(shape):
    lives = [lambda node: node.choose(None, 1)] * 4
    chosen = play(*lives, topology={"kind": shape, "nodes": 4})[0]
    assert chosen == [[1, 2, 3], [0, 2, 3], [0, 1, 3], [0, 1, 2]]


def test_the_jitter_of_each_message_is_that_of_its_address_however_many_are_drawn_at_once():
    numbers = range(1, 200)
    (_, heard), _ = play(sends(*[(10 * number, 1, 1000) for number in numbers]), listens(), link={"jitter": "4 s"})
    jitters = [4 * draws.uniform(draws.fold(draws.root(0, 0, "channel"), 1, 0, number)) for number in numbers]
    assert [time for time, _ in heard] == pytest.approx([10 * n + 3 + jitters[n - 1] for n in numbers], abs=1e-9)
