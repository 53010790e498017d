"""``--tune``: the moves, the policy that orders them, and the search that tries them."""
