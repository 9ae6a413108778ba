"""The protocols that netsim ships. Importing one registers its `kind`, so they come before a user's."""

from netsim.kernel.protocol import Protocol
from netsim.protocols import baselines, fedasync, fedavg, fedbuff, fedgie, gossip, ring, trust_mtl

__all__ = ["Protocol", "baselines", "fedasync", "fedavg", "fedbuff", "fedgie", "gossip", "ring", "trust_mtl"]
