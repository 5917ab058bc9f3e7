from patchstack.upstream.downloads import sdists

__all__ = ["sdists"]
