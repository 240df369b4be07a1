"""The part of the machine that this process may take, where others are at work beside it."""

_share = 1.0


def share_cores(share: float) -> None:
    """From now on, an interpreter that picks its thread count takes this share of the cores."""
    global _share
    _share = share


def own_cores(usable: int) -> int:
    """That share, and at least one."""
    return max(1, int(usable * _share))
