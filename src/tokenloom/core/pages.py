"""What the scheduler and the kernels must agree on."""

NULL_PAGE = 0  # takes the writes of padding, and stands in for pages that have left a window
