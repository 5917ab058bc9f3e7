from patchstack.upstream.sources import NotAtHand, at_hand
from patchstack.upstream.sources import Sources as AtHand

__all__ = ["AtHand", "NotAtHand", "at_hand"]
