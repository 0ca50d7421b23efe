"""What right and fast mean: the check plan, inputs, comparison and statistics that all back ends share."""

JUDGE_VERSION = 5  # rises when the checks come to reject kernels that the last version accepted
