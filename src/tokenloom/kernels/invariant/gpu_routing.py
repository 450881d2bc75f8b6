"""Routing on a GPU, by the token alone."""

from tokenloom.kernels.gpu import routing
from tokenloom.kernels.invariant.references import without_turns

route = without_turns(routing.route)
