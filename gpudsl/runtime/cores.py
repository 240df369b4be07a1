"""The share of the host's cores that this process may use, as one of several workers."""

_share = 1.0


def share_cores(share: float) -> None:
    """From now on, an interpreter that picks its thread count takes this share of the cores."""
    global _share
    _share = share


def own_cores(usable: int) -> int:
    """This process's share of `usable` cores, which is at least one."""
    return max(1, int(usable * _share))
