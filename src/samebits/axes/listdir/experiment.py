"""The real order may be either of the two that are tried, but not both."""

from samebits.axes.listdir.probe import LISTING
from samebits.experiments.variants import AxisCheck, CannotVary, Variant


def vary(check: AxisCheck) -> str:
    """Try listings reversed, and sorted."""
    if not check.has_reached(LISTING):
        raise CannotVary("the program lists no folder that has several entries")
    orders = {2: "listings in reverse order", 1: "listings sorted"}
    return check.try_each([Variant(words, LISTING, setting=setting) for setting, words in orders.items()])
