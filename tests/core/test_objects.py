"""The scratch repository's batches give what single requests do."""

from patchstack.git import objects


def test_blobs_that_were_read_ahead_keep_their_bytes(isolated, monkeypatch):
    monkeypatch.setattr(objects, "_READ_AHEAD", 20)
    texts = [b"\n\none\n\n", b"", b"no end", b"\0\r\n", b"past the limit, so read when asked for"]
    with objects.scratch() as store:
        blobs = [store.write(text) for text in texts]
        store.read_ahead([*blobs, blobs[0]])
        assert [store.read(blob) for blob in blobs] == texts
        monkeypatch.setattr(store, "_ask", None)
        assert [store.read(blob) for blob in blobs[:-1]] == texts[:-1]
