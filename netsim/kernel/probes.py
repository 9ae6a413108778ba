"""Small messages that gather trust evidence before learning starts.

Probes go in slots. In each, every node sends one to each listener, and a slot lasts until the slowest could arrive.
"""

import numpy as np

from netsim.core import draws
from netsim.core.arrays import Ids
from netsim.kernel.channel import either, passage
from netsim.kernel.routes import Router
from netsim.kernel.world import Pairs, World

_FIRST = 2**40  # the number of the first probe, apart from those of other messages


def probe(world: World) -> None:
    """Sets the world's `start` and `probed`, and charges its ledger."""
    experiment, network, trust = world.experiment, world.network, world.experiment.trust
    if not trust or not trust.probes:
        return
    src, dst, hops, links = _paths(world, *_audience(world))
    if not len(links):
        return
    firsts = hops.cumsum() - hops
    latency, jitter = (np.add.reduceat(values[links], firsts) for values in (network.latency, network.jitter))
    path_loss = 1 - np.multiply.reduceat(1 - network.loss[links], firsts)
    loads = ((links, network.bandwidth), (src, network.uplink), (dst, network.downlink))
    size = trust.probe_size + experiment.link.overhead
    slot = size * max((np.bincount(users, minlength=len(rate)) / rate).max() for users, rate in loads)
    slot += (latency + jitter).max()

    pairs, beta = Pairs([world], dst, src), np.zeros(len(src))
    first_hop = network.dst[links[firsts]]
    messages, delivered = np.zeros((2, len(src)), np.int64)
    unrepeated = experiment.link.model_copy(update={"reliable": False})
    for number in range(trust.probes):
        time, count = number * slot, _FIRST + number
        loss = path_loss
        if world.radio_loses:
            loss = either(loss, network.radio_loss(links, firsts, time, 1, count, pairs.displaced(1)))
        sent, lost = np.ones(len(src), bool), np.zeros(len(src), bool)
        if loss.any():
            lost = passage(unrepeated, size, latency, loss, draws.fold(pairs.key("channel"), count))[2]
        if network.outages:
            cut = np.minimum.reduceat(network.outages.cut(links, time, time + slot, 1), firsts)
            sent, lost = cut > time, lost | (cut < np.inf)
        heard = sent & ~lost
        beta = np.where(heard, trust.observed(beta, pairs.signal(time, 1, count, first_hop)), beta)
        messages += sent
        delivered += heard
    world.ledger.sent(src, messages, size * messages, messages - delivered)
    world.ledger.carried(links, *(each.repeat(hops) for each in (messages, size * messages, messages - delivered)))
    world.ledger.received(dst, delivered, size * delivered)
    world.start = float(trust.probes * slot)
    world.probed = dict(zip(zip(dst.tolist(), src.tolist(), strict=True), beta.tolist(), strict=True))
    world.ledger.nodes["transfer_s"] += world.start - network.downtimes(np.full(network.total, world.start))


def _paths(world: World, src: Ids, dst: Ids) -> tuple[Ids, Ids, Ids, Ids]:
    """The senders and listeners that have a path, its number of hops, and the links of all paths in turn."""
    if ((links := world.network.find(src, dst)) >= 0).all():
        return src, dst, np.ones_like(links), links
    router = Router(world.network)
    paths = [router.path(*pair, 0.0, 1, always_up=True) or () for pair in zip(src.tolist(), dst.tolist(), strict=True)]
    hops = np.array(list(map(len, paths)))
    return src[hops > 0], dst[hops > 0], hops[hops > 0], np.array([*path for path in paths], np.int64)


def _audience(world: World) -> tuple[Ids, Ids]:
    """Senders, and who listens to each."""
    network = world.network
    if network.master is not None:
        return np.arange(network.size), np.full(network.size, network.master)
    if world.experiment.protocol.addresses_anyone:
        senders, listeners = np.nonzero(~np.eye(network.size, dtype=bool))
        return senders, listeners
    return network.src, network.dst
