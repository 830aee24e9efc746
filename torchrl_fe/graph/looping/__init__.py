"""Learns the graph of one row with its loops left rolled, so that it is short enough to ship as source code."""

from torchrl_fe.graph.looping.listing import Fill, Listing, Variable, WholeCall, nodes_of
from torchrl_fe.graph.looping.lowering import listing_of, listing_of_a_subroutine

__all__ = ["Fill", "Listing", "Variable", "WholeCall", "listing_of", "listing_of_a_subroutine", "nodes_of"]
